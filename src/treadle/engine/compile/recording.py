"""What a tape and a CUDA graph share: generated code that is recorded once, on inputs that lie at fixed addresses."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

MOST_RECORDINGS = 8


class Recording:
    def __init__(self, code: Any, copied: set[int], changed: list[int]) -> None:
        """By index: the inputs that are new at each call, and so are copied in, and those that the code changes."""
        self._code, self._copied, self._changed = code, copied, changed
        self._addresses: list[int] = []
        self._recordings_left = MOST_RECORDINGS if copied.isdisjoint(changed) else 0

    def _addresses_of(self, inputs: Sequence[Tensor]) -> list[int]:
        addresses = [*map(Tensor.data_ptr, inputs)]
        for index in self._copied:
            addresses[index] = 0
        return addresses

    def _inputs_to_record(self, given: Sequence[Tensor]) -> list[Tensor]:
        """With buffers for those that are copied, as from now on any is that has moved since the last recording."""
        for index, (old, new) in enumerate(zip(self._addresses, self._addresses_of(given), strict=False)):
            can_copy = type(given[index]) is not nn.Parameter and index not in self._changed
            if old != new and can_copy and all(given[index].stride()):  # torch copies into no expanded tensor
                self._copied.add(index)  # such as a tensor that the model assigns at each step
        return [
            each.new_empty_strided(each.shape, each.stride()).copy_(each.detach()) if index in self._copied else each
            for index, each in enumerate(given)
        ]
