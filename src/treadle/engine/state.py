"""The user's state: finding its parts, and taking and restoring everything in it but the modules' weights."""

from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle._torch import eager
from treadle.data.rng import rng_restorer
from treadle.engine.backend.device import is_spread
from treadle.engine.containers import refill
from treadle.engine.context import Resume
from treadle.engine.fsdp import refuse_unless_fsdp
from treadle.engine.modes import holds_trained, is_pretrained, left_in_eval, modes_kept, with_modes
from treadle.engine.state_io import Originals, everything, load_optimizer, put, take, to_device_of
from treadle.engine.undo import put_back, restorer
from treadle.errors import UsageError
from treadle.metrics.values import Carry, Values
from treadle.runs.weights import is_sharded, sharded_like


class State:
    """Its own `state_dict` is what all ranks share. `RankState` has the rest."""

    def __init__(self, values: MutableMapping[str, Any]) -> None:
        """Of a ChainMap, the first dict is the one that may change, and the others hold modules and optimizers."""
        first, *others = values.maps if isinstance(values, ChainMap) else [values]
        if not isinstance(first, dict):
            raise UsageError(f'state must be a dict, such as {{"model": model}}, not a {type(first).__name__}')
        self.values, self._given = first, dict(ChainMap(*others))
        for name, part in self._given.items():
            if first.get(name, part) is not part:
                raise UsageError(f"the run saves its own {name} as {name!r}, so give state[{name!r}] another name")
            if not isinstance(part, nn.Module | Optimizer):
                raise UsageError(f"{name!r} is no module or optimizer, so it belongs in the ChainMap's first dict")
        self.carried: set[str] = set()
        self.in_eval: dict[str, nn.Module] = {}
        """Pretrained models that are frozen, and so were left in eval mode."""
        self.initial = dict(first)
        self.on_entry = Originals(first)
        self.originals = self.on_entry.at | self._given
        self._shapes = {key: buffer.shape for key, buffer in self.named_buffers().items()}
        self._groups = {name: len(optimizer.param_groups) for name, optimizer in self.optimizers.items()}
        for name, module in self.modules.items():
            if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
                kind = type(module).__name__
                raise UsageError(f"{name!r} is a {kind}: give the plain module, and start with torchrun")
        self.is_sharded = any(map(is_sharded, self.parameters().values()))
        if self.is_sharded:
            refuse_unless_fsdp(self.modules, self.parameters())

    def of_type(self, kind: type) -> dict[str, Any]:
        found = dict(everything(self.values)) | self._given
        return {name: part for name, part in found.items() if isinstance(part, kind)}

    @property
    def modules(self) -> dict[str, nn.Module]:
        return {name: eager.uncompiled(module) for name, module in self.of_type(nn.Module).items()}

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return self.of_type(Optimizer)

    @property
    def schedulers(self) -> dict[str, LRScheduler]:
        return self.of_type(LRScheduler)

    def submodules(self) -> dict[str, nn.Module]:
        return {key: part for name, module in self.modules.items() for key, part in module.named_modules(prefix=name)}

    def parameters(self) -> dict[str, Tensor]:
        """The modules' parameters, and the tensors of the state that an optimizer may train."""
        own: dict[str, Any] = {k: t for k, t in self.of_type(Tensor).items() if self.originals.get(k) is t}
        inside = {key: p for name, module in self.modules.items() for key, p in module.named_parameters(name)}
        return inside | {name: tensor for name, tensor in own.items() if tensor.requires_grad}

    def _tensors(self) -> dict[str, Tensor]:
        """All that an optimizer may be given."""
        return self.of_type(Tensor) | self.parameters()

    def trained(self) -> list[Tensor]:
        """The optimizers' parameters. Without an optimizer, all that require grad."""
        if not (optimizers := self.optimizers):
            return [parameter for parameter in self.parameters().values() if parameter.requires_grad]
        listed = [p for optimizer in optimizers.values() for group in optimizer.param_groups for p in group["params"]]
        return [parameter for parameter in listed if parameter.is_floating_point() or parameter.is_complex()]

    def in_first_groups(self) -> list[Tensor]:
        """The optimizers' parameters, without the groups that were added during the run."""
        groups = [each.param_groups[: self._groups.get(name, 0)] for name, each in self.optimizers.items()]
        return [parameter for own in groups for group in own for parameter in group["params"]]

    def named_buffers(self) -> dict[str, Tensor]:
        return {key: b for name, m in self.modules.items() for key, b in m.named_buffers(name) if not is_lazy(b)}

    def buffers(self) -> list[Tensor]:
        return [each for each in eager.buffers_in(self.modules.values()) if type(each) is Tensor or not is_lazy(each)]

    def reshaped(self) -> set[str]:
        """The buffers that have appeared during the run, or changed their shape."""
        return {key for key, buffer in self.named_buffers().items() if buffer.shape != self._shapes.get(key)}

    def unlisted_buffers(self) -> dict[tuple[str, str], Tensor]:
        """Those that `state_dict` leaves out. They may be caches, or may steer the training."""
        listed = {key for name, module in self.modules.items() for key in module.state_dict(prefix=f"{name}.")}
        return {key.rpartition(".")[::2]: each for key, each in self.named_buffers().items() if key not in listed}

    def check_optimizer(self, name: str, optimizer: Optimizer) -> None:
        if self.originals.get(name) is not optimizer:
            raise UsageError(
                f"the optimizer {name!r} was put in the state during the run, so a resume could not make it again. "
                "Put each optimizer there under a name of its own, before the loop"
            )
        known = set(self._tensors().values())
        if strays := sum(p not in known for group in optimizer.param_groups for p in group["params"]):
            raise UsageError(
                f"{strays} parameters of {name!r} are in no module or tensor of the state, so they would not be saved. "
                "Add their module to the state; after fully_shard or a copy of the model, build the optimizer anew"
            )

    def is_spread(self, device: torch.device) -> bool:
        return self.is_sharded or any(parameter.device != device for parameter in self.parameters().values())

    def move(self, device: torch.device, named: bool) -> None:
        """What the user has put on an accelerator stays there, unless they have `named` the device."""
        for module in self.modules.values():
            if not is_spread(module) and (named or all(parameter.is_cpu for parameter in module.parameters())):
                module.to(device)
        for _, tensor in everything(self.values, in_buffers=device.type != "cpu"):
            is_elsewhere = isinstance(tensor, Tensor) and tensor.device != device and not is_sharded(tensor)
            if is_elsewhere and (named or tensor.is_cpu):
                tensor.data = tensor.data.to(device)
        for optimizer in self.optimizers.values():
            for parameter, own in optimizer.state.items():
                if isinstance(parameter, Tensor):
                    own.update(to_device_of(parameter, own))

    @contextmanager
    def training(self, switches: bool, inside: bool) -> Iterator[list[str]]:
        """Yields the modules that it has put in train mode. Modes and frozen parameters are as before afterwards."""
        parameters = self.parameters()
        before = [parameter.requires_grad for parameter in parameters.values()]
        with modes_kept(list(self.modules.values())):
            for name, module in self.modules.items() if switches and self.optimizers else ():
                self.in_eval |= left_in_eval(name, module, inside)
            switched = self.switch_to_train()
            # Only a pretrained model is in eval mode by nobody's choice, so only that follows when it is unfrozen.
            self.in_eval = {key: part for key, part in self.in_eval.items() if inside and is_pretrained(part)}
            for optimizer in with_modes(self.optimizers.values()):
                optimizer.train()
            self._flags_on_entry = self._flags()
            try:
                yield switched
            finally:
                for parameter, requires_grad in zip(parameters.values(), before, strict=True):
                    parameter.requires_grad = requires_grad

    def switch_to_train(self) -> list[str]:
        """Put those of `in_eval` in train mode that now hold trained parameters. Returns their names."""
        thawed = {key: part for key, part in self.in_eval.items() if any(p.requires_grad for p in part.parameters())}
        trained = set(self.trained() if thawed else ())
        names = [key for key, part in thawed.items() if holds_trained(part, trained)]
        for name in names:
            self.in_eval.pop(name).train()
        return names

    def modes(self) -> dict[str, bool]:
        return {key: part.training for key, part in self.submodules().items()}

    def _flags(self) -> dict[str, bool]:
        return self.modes() | {key: parameter.requires_grad for key, parameter in self.parameters().items()}

    def carry(self, values: Values) -> list[Any]:
        """Unwrap the values that are carried, in place, and keep them in the state. Returns them."""
        names = [name for name, value in values.items() if type(value) is Carry]
        for name in names:
            self.values[name] = values[name] = values[name].value
            self.carried.add(name)
        return [values[name] for name in names]

    def snapshot(self) -> Callable[[], None]:
        """Returns what undoes a forward pass: to the modules, the state's other values, and the RNG."""
        parts, restore_rng = list(self.submodules().values()), rng_restorer()
        restore_held = restorer(parts, [self.values, *(p for part in parts for p in part.parameters(recurse=False))])
        buffers = [(part, *named) for part in parts for named in part.named_buffers(recurse=False)]
        copies = [(part, name, each, each.detach().clone()) for part, name, each in buffers if not is_lazy(each)]

        def undo() -> None:
            restore_rng()
            restore_held()
            for part, name, buffer, copy in copies:
                setattr(part, name, put_back(buffer, copy))

        return undo

    def state_dict(self) -> dict[str, Any]:
        flags = {key: flag for key, flag in self._flags().items() if flag != self._flags_on_entry.get(key)}
        names, added = {tensor: key for key, tensor in self._tensors().items()}, {}
        for name, optimizer in self.optimizers.items():
            groups = optimizer.param_groups[self._groups.get(name, 0) :]
            if groups or self.originals.get(name) is not optimizer:
                self.check_optimizer(name, optimizer)
            added[name] = [[names[parameter] for parameter in group["params"]] for group in groups]
        return {
            "flags": flags,
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "added": added,
            "buffers": self.unlisted_buffers(),
            "reshaped": self.reshaped(),
            "carried": self.carried,
            "in_eval": list(self.in_eval),
        }

    def load_state_dict(self, state: dict[str, Any], resume: Resume) -> None:
        self.carried = state["carried"]
        self.in_eval = {key: part for key, part in self.in_eval.items() if key in state.get("in_eval", ())}
        self._shapes = {key: shape for key, shape in self._shapes.items() if key not in state["reshaped"]}
        parts, known = self.submodules(), self._tensors()
        for key, parameter in self.parameters().items():
            parameter.requires_grad = state["flags"].get(key, parameter.requires_grad)
        for key, part in parts.items():
            part.training = state["flags"].get(key, part.training)
        for (owner, key), buffer in state["buffers"].items():
            if owner in parts and not hasattr(parts[owner], key):
                parts[owner].register_buffer(key, buffer, persistent=False)
            elif owner in parts:
                setattr(parts[owner], key, refill(getattr(parts[owner], key), buffer))
        for name, optimizer in self.optimizers.items():
            optimizer.state.clear()
            replaced = any(k.startswith(f"{name}.") and k.endswith((".type", ".parameters")) for k in resume.changes)
            if name in state["optimizers"] and not replaced:
                added = [[known[key] for key in group] for group in state["added"][name]]
                load_optimizer(name, optimizer, state["optimizers"][name], added)
                self._groups[name] = len(optimizer.param_groups) - len(added)


class RankState:
    """What each rank has of the state for itself. Gradients are kept, unless they are among those `cleared`."""

    def __init__(self, state: State, cleared: Callable[[], set[Tensor]]) -> None:
        self._state, self._cleared = state, cleared

    def state_dict(self) -> dict[str, Any]:
        state, cleared = self._state, self._cleared()
        left = {key: p.grad for key, p in state.parameters().items() if p.grad is not None and p not in cleared}
        initial = {name: state.initial.get(name) for name in state.carried}
        return {"values": take(state.values, state.on_entry), "gradients": left, "initial": initial}

    def load_state_dict(self, own: dict[str, Any], resume: Resume) -> None:
        state = self._state
        put(own["values"], state.values)
        state.initial = state.values | own["initial"]
        for key, parameter in state.parameters().items():
            gradient = own["gradients"].get(key)
            parameter.grad = None if gradient is None else sharded_like(parameter, gradient).to(parameter.device)
