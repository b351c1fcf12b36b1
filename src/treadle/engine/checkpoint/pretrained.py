"""A Transformers or PEFT model's files, laid out for `from_pretrained` with each tensor stored once."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle._torch.eager import uncompiled, uncompiled_key
from treadle.engine.modes import modes_kept
from treadle.runs.base import Base, describe
from treadle.runs.checkpoints import ADAPTER, ALIASES, BASE, EXTRA, TRAINED, WEIGHTS, file_name
from treadle.runs.redaction import masked
from treadle.runs.weights import is_sharded, named_weights

PEFT_PREFIX = "base_model.model."


class Pretrained:
    """For one module of the state. Any other kind of module is stored as it is."""

    def __init__(self, name: str, modules: Mapping[str, nn.Module], writes: bool, say: Callable[[str], None]) -> None:
        self._name, self._say = name, say
        self._model: Any = uncompiled(modules[name])
        self._is_read = name == _read_from_folder(modules)
        self._is_adapted = _is_adapted(self._model)
        origins = (getattr(part, "name_or_path", None) for part in self._model.modules() if _is_adapted(part))
        origin = next(filter(None, origins), None) if writes else None
        self._base = Base(str(origin)) if origin else None
        self._record: dict[str, Any] = {}
        self._tied: dict[str, str] = {}
        self._trained: set[str] = set()
        self._changed: set[str] = set()
        self._said: set[str] = set()

    @property
    def needs_whole_weights(self) -> bool:
        return self._is_read and not self._is_adapted

    def is_of_adapter(self, key: str) -> bool:
        """Whether a weight may go in the adapter's file, which rank 0 writes whole."""
        if not (self._is_read and self._is_adapted):
            return False
        return key in self._trained or not self._model.peft_config.keys().isdisjoint(key.split("."))

    def stored(self, entries: dict[str, Any], fixed: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The entries to store, and those of the `fixed` (untrained) ones that may be written once."""
        base, model = self._base, self._model
        found = base.find(fixed) if base else {}
        self._record = {**base.on_hub, "tensors": found} if base and base.on_hub and found else {}
        if self._is_read and not self._is_adapted:
            ties = _ties(model)
            self._tied = {k: to for k, to in ties.items() if to not in ties and entries.get(k, k) is entries.get(to)}
        elif self._is_read:  # a quantized base differs from its files, but loading makes it so again
            compared = base and base.has_files and not getattr(model, "is_quantized", False)
            self._trained = {key for key in entries if getattr(entries[key], "requires_grad", False)}
            self._changed = {key for key in entries if compared and key not in found and not is_sharded(entries[key])}
            self._changed |= self._trained
        elsewhere = self._tied.keys() | self._record.get("tensors", {}).keys()
        entries = {key: value for key, value in entries.items() if key not in elsewhere}
        return entries, {key: value for key, value in fixed.items() if key in entries and key not in self._changed}

    def complete(self, files: dict[str, Any], places: dict[str, str], averaged: Callable[[], Any]) -> None:
        """Add to a checkpoint's files. `places` has the keys in other files. Inside `averaged` an EMA is applied."""
        if self._record:
            files[self._file(BASE)] = self._record
            self._say_once(f"The weights of {describe(self._record)} are recorded, and not copied.")
        elif self._base:
            self._say_once("Note: the adapter's base is stored too: it is sharded, or not in the Hugging Face cache.")
        if self._tied:
            files[self._file(ALIASES)] = {"tied": self._tied}
        try:
            if self._is_read and self._is_adapted:
                self._add_adapter(files, averaged)
            elif self._is_read:
                self._add_model(files, places)
        except Exception as error:  # the checkpoint is whole without them, and the run must not be lost
            self._say_once(f"Note: from_pretrained cannot read the checkpoints, though run.load can: {error!r}.")

    def _add_model(self, files: dict[str, Any], places: dict[str, str]) -> None:
        model, own = self._model, self._file(WEIGHTS)
        if absent := named_weights(model).keys() - {*files[own], *places, *self._tied}:
            raise ValueError(f"{min(absent)} is offloaded, or of a type that goes in {self._file(EXTRA)}")
        config = json.loads(model.config.to_json_string())
        config.pop("transformers_weights", None)  # it names the file that the model came from
        config["dtype"] = str(model.dtype).removeprefix("torch.")
        config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
        configs = {"config.json": config}
        if getattr(model, "generation_config", None) is not None:
            configs["generation_config.json"] = json.loads(model.generation_config.to_json_string())
            configs["generation_config.json"].pop("compile_config", None)  # it cannot be loaded again
        files |= {name: masked(each) for name, each in configs.items()}
        if places or self._name != "model":
            trained = self._file(TRAINED) if places else own
            files[trained] = files.pop(own)
            places = places | dict.fromkeys(files[trained], trained)
            files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}

    def _add_adapter(self, files: dict[str, Any], averaged: Callable[[], Any]) -> None:
        from peft import PeftModel, get_peft_model_state_dict

        model, own, live = self._model, files[self._file(WEIGHTS)], named_weights(self._model)
        active = getattr(model, "active_adapters", list(model.peft_config))
        if len(active := active() if callable(active) else active) != 1:
            raise ValueError(f"a folder holds one active adapter, but the model has {active}")
        config, keys = self._adapter_config(active[0]), {id(value): key for key, value in live.items() if key in own}
        prefix, adapter, aliases = "" if isinstance(model, PeftModel) else PEFT_PREFIX, {}, dict[str, str]()
        with averaged(), modes_kept([model]), torch.no_grad():  # a prompt is computed by its encoder
            both = live | model.state_dict(keep_vars=True)  # PEFT seeks some keys as compiled, and some not
            theirs = get_peft_model_state_dict(model.eval(), both, active[0], save_embedding_layers=False)
            for name, value in {prefix + uncompiled_key(name): value for name, value in theirs.items()}.items():
                if (key := keys.pop(id(value), None)) is not None:
                    aliases[key], adapter[name] = name, own[key]
                else:
                    adapter[name] = value.to("cpu", copy=True).contiguous()
        # PEFT loads any other weight by the model's own key, so a base that was changed comes back changed.
        unused = {*model.peft_config, "original_module"}
        for key in sorted(self._changed & own.keys() - aliases.keys()):
            if unused.isdisjoint(key.split(".")) and prefix + key not in adapter:
                aliases[key], adapter[prefix + key] = prefix + key, own[key]
        files[self._file(WEIGHTS)] = {key: value for key, value in own.items() if key not in aliases}
        files |= {ADAPTER: adapter, "adapter_config.json": config, self._file(ALIASES): {"adapter": aliases}}

    def _adapter_config(self, adapter: str) -> Any:
        config = json.loads(json.dumps(self._model.peft_config[adapter].to_dict(), default=sorted))
        base = self._model.get_base_model() if hasattr(self._model, "get_base_model") else self._model
        config["inference_mode"] = True
        config["base_model_name_or_path"] = config["base_model_name_or_path"] or getattr(base, "name_or_path", None)
        config["revision"] = config["revision"] or self._record.get("revision")
        if not config["task_type"]:
            kind = type(uncompiled(base))
            config["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        return masked(config)

    def _file(self, suffix: str) -> str:
        return file_name(self._name, suffix)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


def _is_adapted(module: Any) -> bool:
    return bool(getattr(module, "peft_config", None))


def _ties(model: Any) -> dict[str, str]:
    """The keys that `from_pretrained` ties again, by the config as it is now, each with its source."""
    try:
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
    except Exception:  # a model that cannot say has its tied weights stored under each key
        return {}


def _read_from_folder(modules: Mapping[str, Any]) -> str | None:
    """A folder is one model to `from_pretrained`: that named "model", or else the only such one that trains."""
    names = [
        name
        for name, module in modules.items()
        if hasattr(module, "save_pretrained")
        and (_is_adapted(module) or hasattr(getattr(module, "config", None), "to_json_string"))
        and (name == "model" or ("model" not in modules and any(each.requires_grad for each in module.parameters())))
    ]
    return names[0] if len(names) == 1 else None
