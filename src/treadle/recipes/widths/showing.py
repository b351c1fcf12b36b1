"""`treadle widths show`."""

from treadle import UsageError
from treadle.recipes.bounds import image_shape
from treadle.recipes.widths import results
from treadle.recipes.widths.paths import SEARCH, numbers_in, read_path, recipe_of, run_at, space_of
from treadle.recipes.widths.settings import Show
from treadle.recipes.widths.space import Space, text


def show(settings: Show) -> None:
    words = numbers_in(settings.path)
    run = None if words else run_at(settings.path)
    usual = space_of(run) if run else Space(blocks=_blocks(len(words or ())))
    shape = usual.shape if settings.input is None else image_shape(settings.input)
    space = Space(shape, settings.classes or usual.classes, settings.blocks or usual.blocks)
    path = read_path(settings.path, space)
    print(f"path        {text(path)}")
    print(f"MACs        {space.macs(path):,} ({space.macs(path) / space.macs(space.full):.1%} of full width)")
    print(f"parameters  {space.parameters(path):,}")
    print(f"shortcuts   {sum(each.kernel == 1 for each in space.convolutions(path))}")
    if settings.layers:
        for each in space.convolutions(path):
            print(f"{each.name:<12}{each.inputs:>4} -> {each.outputs:<3} stride {each.stride}{each.macs:>14,} MACs")
    if run and recipe_of(run) == SEARCH:
        for job in results.read_summary(run)["jobs"]:
            if job["kind"] in results.COMPARED:
                outcome = f"{job['test/accuracy']:.2%} on the test set" if "test/accuracy" in job else job["status"]
                print(f"{job['kind']:<12}{job['macs']:,} MACs, {outcome}")


def _blocks(widths: int) -> int:
    if widths % 6 != 1:
        raise UsageError(
            f"the path has {widths} widths, and needs one for the stem and two for each block: 7, 13, 19, ..."
        )
    return widths // 6 or Space.blocks
