"""How a batch gets from a worker to the trainer. Sharing a small tensor's memory costs far more than copying it."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

MOST_BYTES_COPIED = 1 << 17
COPIED_TYPES = {torch.float64, torch.float32, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool}


class Parcel:
    """Wraps a batch, and is unpickled as the batch itself."""

    def __init__(self, batch: Any) -> None:
        self._packed = io.BytesIO()
        _Packer(self._packed).dump(batch)

    def __reduce__(self) -> Any:
        return pickle.loads, (self._packed.getvalue(),)


class _Packer(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        if not plain or value.dtype not in COPIED_TYPES or value.requires_grad or value.is_nested:
            return NotImplemented
        if value.nbytes > MOST_BYTES_COPIED or not value.is_contiguous():
            return NotImplemented
        return _unpacked, (value.numpy(force=True).tobytes(), value.dtype, tuple(value.shape), value.stride())


def _unpacked(content: bytes, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """In torch's own memory and with the same strides, since both can change the last bit of a product."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    tensor.numpy().reshape(-1).view("u1").data[:] = content
    return tensor
