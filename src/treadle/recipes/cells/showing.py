"""`treadle cells show`."""

from treadle.recipes.bounds import image_shape
from treadle.recipes.cells.drawing import cells_section, state_name
from treadle.recipes.cells.parsing import read_genotype
from treadle.recipes.cells.settings import Show
from treadle.recipes.cells.size import measure


def show(settings: Show) -> None:
    genotype = read_genotype(settings.genotype)
    size = measure(genotype, settings.channels, settings.layers, image_shape(settings.input), settings.classes)
    print(genotype.text(nested=settings.nested))
    for kind, cell in genotype.cells.items():
        print(f"\n{kind} cell")
        for state, node in enumerate(cell.nodes, 2):
            print(f"  {state_name(state)} = {' + '.join(f'{name}({state_name(source)})' for name, source in node)}")
        print(f"  c[k] = concat({', '.join(map(state_name, cell.concat))})")
    print(f"\n{settings.channels} channels, {settings.layers} layers, {settings.input}, {settings.classes} classes")
    for name, count in zip(("parameters", "with auxiliary head", "MACs per image"), size, strict=True):
        print(f"  {name:<20}{count:>15,}")
    if settings.draw:
        cells_section(genotype).write(settings.draw)
        print(f"\nDrew the cells in {settings.draw}")
