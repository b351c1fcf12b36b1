"""The weights that a run begins with. A checkpoint replaces them, but others may make it another experiment.

A script that sets no seed draws other weights at each start, and is still the same experiment.
"""

from typing import Any

import torch
from torch import Tensor, nn

from treadle.engine.checkpoint.plain_values import MOST_SHOWN, sampled_form
from treadle.engine.checkpoint.text import short_hash
from treadle.engine.state import State

WEIGHTS, DRAWN, ORIGIN = "model.weights.", "model.drawn", "model.origin"
LARGEST_SEED = 2**32  # the one that torch takes when it is given none is larger


class FirstWeights:
    def __init__(self, state: State) -> None:
        parts = state.submodules().values()
        self._tensors = state.parameters() | state.named_buffers()
        self.forms = {name: form for name, tensor in self._tensors.items() if (form := sampled_form(tensor))}
        # Transformers marks the parameters that it found in the files.
        origins = sorted({str(name) for part in parts if (name := vars(part).get("name_or_path"))})
        self._loaded = {name for name in self.forms if origins and hasattr(self._tensors[name], "_is_hf_initialized")}
        self._norms = {p for part in parts if "Norm" in type(part).__name__ for p in part.parameters(recurse=False)}
        trained = {name for name in self.forms if self._tensors[name].requires_grad} - self._loaded
        self.facts: dict[str, Any] = {WEIGHTS + name: form for name, form in self.forms.items() if name not in trained}
        self.facts[ORIGIN] = short_hash(origins)
        if torch.initial_seed() < LARGEST_SEED:
            self.facts[DRAWN] = short_hash([form for name, form in self.forms.items() if name in trained])

    def are_redrawn(self, earlier: dict[str, Any]) -> bool:
        """Whether the script's random draws differ from those at the first start."""
        return DRAWN not in self.facts or self.facts[DRAWN] != earlier.get(DRAWN)

    def excused(self, earlier: dict[str, Any], same_objects: bool) -> set[str]:
        """The facts that may differ in an honest rerun."""
        changed = {name for name in self.forms if self.facts.get(WEIGHTS + name) != earlier.get(WEIGHTS + name)}
        excused = {name for name in changed if same_objects and not _is_frozen(self._tensors[name])}
        if self.are_redrawn(earlier):
            # A few pretrained layers may have been initialized again.
            if self.facts[ORIGIN] != earlier.get(ORIGIN) or 2 * len(changed & self._loaded) > len(self._loaded):
                changed -= self._loaded
            excused |= {name for name in changed if self._may_be_drawn(self._tensors[name])}
        return {DRAWN, ORIGIN, *(WEIGHTS + name for name in excused)}

    def _may_be_drawn(self, tensor: Tensor) -> bool:
        """No initializer draws a frozen normalization layer, or a few round numbers such as a temperature."""
        if isinstance(tensor, nn.Parameter):
            return tensor.requires_grad or tensor not in self._norms
        if not tensor.is_floating_point() or tensor.numel() > MOST_SHOWN:
            return True
        numbers = tensor.flatten().tolist()
        is_mask = len(numbers) > 1 and {*numbers} <= {-1, 0, 1}
        return is_mask or tensor.itemsize < 4 or any(len(f"{abs(number):.7g}") > 5 for number in numbers)


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad
