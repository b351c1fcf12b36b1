"""What the user asked to have called around each step."""

from collections import Counter
from typing import Any

from treadle.data.rng import reseed
from treadle.errors import UsageError
from treadle.metrics.monitor import Monitor, check_apart
from treadle.metrics.window import Gather, Window


class Hooks:
    def __init__(self, hooks: list[Any], log: Any, gather: Gather | None) -> None:
        self.monitors = [hook for hook in hooks if isinstance(hook, Monitor)]
        check_apart(self.monitors)
        for monitor in self.monitors:
            monitor.begin(log, gather)
        self._before = [hook.before_step for hook in hooks if hasattr(hook, "before_step")]
        self._may_draw = any(getattr(hook, "may_draw", True) for hook in hooks if hasattr(hook, "before_step"))
        self.after = [
            getattr(hook, "after_step", hook) for hook in hooks if hasattr(hook, "after_step") or callable(hook)
        ]
        self.may_draw_after = any(getattr(hook, "may_draw", True) for hook in hooks)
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

    def before_step(self, step: Any, seed: int, rank: int) -> None:
        if self._may_draw:
            reseed("hooks", seed, step.number, rank)
        for hook in self._before:
            hook(step)

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self._stateful.items()}

    def load_state_dict(self, own: dict[str, Any], windows_of: list[dict[str, Any]]) -> None:
        """Monitors take their half-filled windows from `windows_of`, so each counts once when the ranks change."""
        for name, hook in self._stateful.items():
            if name in own and isinstance(hook, Monitor):
                for state in windows_of:
                    hook.load_state_dict(state[name])
                hook.load_state_dict(own[name] | {"window": Window().state_dict()})
            elif name in own:
                hook.load_state_dict(own[name])
