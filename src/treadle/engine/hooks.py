"""What the user asked to have called around each step, validation and save."""

from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any

from treadle.data.rng import fork_rng, reseed
from treadle.engine.context import Context, Resume
from treadle.engine.hook_checks import check_hook
from treadle.metrics.monitor import Monitor, check_apart
from treadle.metrics.window import Window


class Hooks:
    def __init__(self, hooks: list[Any], log: Any, context: Context, dry_run: bool) -> None:
        for hook in hooks:
            check_hook(hook)
        self._context, self._hooks = context, hooks
        self.wants_saves = any(context.ranks.gather(any(hasattr(hook, "after_save") for hook in hooks)))
        self.monitors = [hook for hook in hooks if isinstance(hook, Monitor)]
        check_apart(self.monitors)
        for monitor in self.monitors:
            monitor.begin(log, context.ranks.gather_if_several, dry_run)
        before = [hook.before_step for hook in hooks if hasattr(hook, "before_step")]
        after = [getattr(hook, "after_step", hook) for hook in hooks if hasattr(hook, "after_step") or callable(hook)]
        self._before, self.after = ([context.timer.timed("hooks", hook) for hook in each] for each in (before, after))
        self.sees_each_step = bool(before or after)
        self._drawing = [hook for hook in hooks if not isinstance(hook, Monitor) or hook.may_draw]
        self._draws_before = any(hasattr(hook, "before_step") for hook in self._drawing)
        # Saved under names that stay the same when other hooks come or go.
        self._stateful: dict[str, Any] = {}
        self._before_end: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        for hook in hooks:
            if hasattr(hook, "state_dict"):
                kind = ",".join(hook.names) if isinstance(hook, Monitor) else type(hook).__name__
                seen[kind] += 1
                self._stateful[f"{kind} {seen[kind]}"] = hook

    def before_step(self, step: Any) -> None:
        if self._draws_before:
            reseed("hooks", self._context.seed, step.number, self._context.ranks.rank)
        for hook in self._before:
            hook(step)

    def after_validation(self, step: Any, scores: dict[str, Any], regular: bool) -> None:
        """A longer run would not have had the validation at the end, so what a hook keeps of that is not saved."""
        listening = {name: hook for name, hook in self._stateful.items() if hasattr(hook, "after_validation")}
        self._before_end = {} if regular else {name: deepcopy(hook.state_dict()) for name, hook in listening.items()}
        self._call("after_validation", step, dict(scores))

    def after_save(self, step: Any, folder: Path) -> None:
        self._call("after_save", step, folder)

    def _call(self, method: str, step: Any, argument: Any) -> None:
        if calls := [getattr(hook, method) for hook in self._hooks if hasattr(hook, method)]:
            with fork_rng(), self._context.timer.span("hooks"):
                reseed(method, self._context.seed, step.number, self._context.ranks.rank)
                for call in calls:
                    call(step, argument)

    def reseed_after_loading(self, step: int) -> None:
        """What hooks draw after a step must not depend on where the next batch was loaded."""
        if self._drawing:
            reseed("after", self._context.seed, step, self._context.ranks.rank)

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self._stateful.items()} | self._before_end

    def load_state_dict(self, own: dict[str, Any], resume: Resume) -> None:
        for name, hook in self._stateful.items():
            if name in own and isinstance(hook, Monitor):
                for state in resume.inherited:
                    hook.load_state_dict(state[name])
                hook.load_state_dict(own[name] | {"window": Window().state_dict()})
            elif name in own:
                hook.load_state_dict(own[name])
