"""Which batches a graph serves."""

from typing import Any

from treadle.engine.update.plan import Plan, shape_of

COMMON = 0.25  # of the steps; an epoch's short last batch is seldom worth a graph


def covers(plan: Plan, batch: Any) -> bool:
    shape = shape_of(batch)
    return bool(_axes(plan, shape) == plan.varying if plan.varying else shape == plan.shape)


def widen(plan: Plan, step: int, batch: Any) -> bool:
    """Count a batch that is not covered. If such are common, graphs are to serve all sizes where it differs."""
    assert plan.compile_from
    shape, plan.others = shape_of(batch), plan.others + 1
    axes = _axes(plan, shape)
    if axes is None or plan.others <= COMMON * (step - plan.compile_from + 2):
        return False
    if any(sizes[axis] < 2 for sizes, own in zip(shape, axes, strict=True) for axis in own):
        return False  # torch takes a size of 1 for a constant
    plan.shape, plan.varying, plan.others, plan.graphs = shape, axes, 0, []
    return True


def _axes(plan: Plan, shape: list[list[int]]) -> list[list[int]] | None:
    """Those that would have to vary for this shape to be covered. None if no choice of them would do."""
    if [*map(len, shape)] != [*map(len, plan.shape)]:
        return None
    return [
        [axis for axis, size in enumerate(sizes) if size != first[axis] or axis in own]
        for sizes, first, own in zip(shape, plan.shape, plan.varying or [[]] * len(shape), strict=True)
    ]
