"""What the user asked to have called around each step."""

from collections import Counter
from typing import Any

from treadle.data.rng import reseed
from treadle.engine.context import Context, Resume
from treadle.errors import UsageError
from treadle.metrics.monitor import Monitor, check_apart
from treadle.metrics.window import Window


class Hooks:
    def __init__(self, hooks: list[Any], log: Any, context: Context) -> None:
        self._context = context
        self.monitors = [hook for hook in hooks if isinstance(hook, Monitor)]
        check_apart(self.monitors)
        for monitor in self.monitors:
            monitor.begin(log, context.ranks.gather_if_several)
        before = [hook.before_step for hook in hooks if hasattr(hook, "before_step")]
        after = [getattr(hook, "after_step", hook) for hook in hooks if hasattr(hook, "after_step") or callable(hook)]
        self._before, self.after = ([context.timer.timed("hooks", hook) for hook in each] for each in (before, after))
        self._drawing = [hook for hook in hooks if not isinstance(hook, Monitor) or hook.may_draw]
        self._draws_before = any(hasattr(hook, "before_step") for hook in self._drawing)
        # Saved under names that stay the same when other hooks come or go.
        self._stateful: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        for hook in hooks:
            if not (callable(hook) or hasattr(hook, "before_step") or hasattr(hook, "after_step")):
                raise UsageError(
                    f"a hook is a function of the step, or has before_step or after_step, but {hook!r} is not"
                )
            if hasattr(hook, "state_dict"):
                kind = ",".join(hook.names) if isinstance(hook, Monitor) else type(hook).__name__
                seen[kind] += 1
                self._stateful[f"{kind} {seen[kind]}"] = hook

    def before_step(self, step: Any) -> None:
        if self._draws_before:
            reseed("hooks", self._context.seed, step.number, self._context.ranks.rank)
        for hook in self._before:
            hook(step)

    def reseed_after_loading(self, step: int) -> None:
        """What hooks draw after a step must not depend on where the next batch was loaded."""
        if self._drawing:
            reseed("after", self._context.seed, step, self._context.ranks.rank)

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self._stateful.items()}

    def load_state_dict(self, own: dict[str, Any], resume: Resume) -> None:
        for name, hook in self._stateful.items():
            if name in own and isinstance(hook, Monitor):
                for state in resume.inherited:
                    hook.load_state_dict(state[name])
                hook.load_state_dict(own[name] | {"window": Window().state_dict()})
            elif name in own:
                hook.load_state_dict(own[name])
