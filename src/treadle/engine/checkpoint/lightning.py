"""The weights in a Lightning checkpoint, which `torch.load` refuses if its hyperparameters hold the user's classes."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch

STORAGES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
STORAGES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
STORAGES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}


class _Inert:
    """Stands in for each class and function that the file names. It keeps its arguments, and does nothing."""

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __call__(*_: Any, **__: Any) -> "_Inert":
        return _Inert()

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Tensor(_Inert):
    def read(self, archive: ZipFile, top: str) -> torch.Tensor:
        (_, dtype, key, *_), offset, shape, strides, *more = self.arguments
        dtype = next(each for each in (*more, dtype) if isinstance(each, torch.dtype))  # newer types come last
        data = bytearray(archive.read(f"{top}/data/{key}"))
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return flat.as_strided(shape, strides, offset)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Nothing is imported. Each class is a fresh one, since a pickle can set attributes on what it gets."""
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        dtype = vars(torch).get(STORAGES.get(name.removesuffix("Storage"), name))
        if module == "torch" and isinstance(dtype, torch.dtype):
            return dtype
        if name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        return type("Inert", (_Tensor if name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3") else _Inert,), {})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_state_dict(path: Path) -> dict[str, Any]:
    """The file's "state_dict". Only its tensors are read, and no object of any other class is made."""
    with ZipFile(path) as archive:
        top = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{top}/data.pkl") as file:
            stored = _Unpickler(file).load()["state_dict"]
        return {key: _value(value, archive, top) for key, value in stored.items()}


def _value(value: Any, archive: ZipFile, top: str) -> Any:
    if isinstance(value, _Tensor):
        return value.read(archive, top)
    if isinstance(value, dict):  # a module's extra state
        return {key: _value(item, archive, top) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_value(item, archive, top) for item in value)
    if not isinstance(value, int | float | str | bytes | None):
        raise pickle.UnpicklingError("the state dict holds an object that is no plain tensor")
    return value
