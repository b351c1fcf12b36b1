"""What a run models and with what: known from the settings and the data, or again from its folder."""

from dataclasses import dataclass
from typing import Any, Self

import treadle
from treadle.recipes.sequence.alphabet import Alphabet
from treadle.recipes.sequence.model import Model
from treadle.recipes.sequence.settings import AS_ORIGINAL, Train
from treadle.recipes.training import saved

RECIPE = "sequence train"


@dataclass
class Task:
    settings: Train
    alphabet: Alphabet
    is_audio: bool

    @classmethod
    def of(cls, run: "treadle.Run") -> Self:
        if (recipe := saved(run)[0]) != RECIPE:
            raise treadle.UsageError(f"{run.path} was made by `treadle {recipe}`, not by `treadle {RECIPE}`")
        return cls(Train.of(run), Alphabet(run.config["symbols"].encode("latin-1")), run.config["audio"])

    def keywords(self) -> dict[str, Any]:
        keywords = self.settings.keywords(RECIPE)
        earlier = treadle.open(place).config if (place := self.settings.continued()) else keywords["config"]
        for name, value in AS_ORIGINAL.items():
            if name not in earlier and keywords["config"][name] == value:  # it would count as a change
                del keywords["config"][name]
        keywords["config"] |= {"symbols": self.alphabet.symbols.decode("latin-1"), "audio": self.is_audio}
        return keywords

    def model(self) -> Model:
        return Model(
            len(self.alphabet),
            self.settings.layout(),
            cell=self.settings.cell,
            activation=self.settings.activation,
            io_sizes=self.settings.io_sizes,
            io_activation=self.settings.io_activation,
            embedding=self.settings.embedding,
            chunk=self.settings.chunk_size,
            dropout=self.settings.dropout,
        )
