"""What a run of this recipe leaves beside its checkpoints."""

import treadle
from treadle.recipes.cells.drawing import cells_section
from treadle.recipes.cells.genotype import Genotype
from treadle.recipes.cells.parsing import FILE_NAME


def write_outputs(loop: "treadle.Loop", genotype: Genotype, *sections: "treadle.Section") -> None:
    if loop.outputs:
        with treadle.whole_file(loop.outputs / FILE_NAME) as file:  # another command may be reading it
            file.write(f"{genotype}\n".encode())
        for section in (cells_section(genotype), *sections):
            section.save(loop.run)
