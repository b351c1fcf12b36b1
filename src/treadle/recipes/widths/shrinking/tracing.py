"""Follows channels through one call of the loss. Those that reach a function without a rule here stay whole."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from treadle.recipes.widths.shrinking.calls import LAYERS, Call, Intercepted, channel_axis, names_by_id
from treadle.recipes.widths.shrinking.graph import Axis, Graph, Layer, Ties
from treadle.trees import tensors_in

OUTPUT = "its outputs are the model's"
SAME_SHAPE = {
    *("to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu", "cuda", "contiguous", "clone", "detach"),
    *("data", "requires_grad", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "bernoulli", "uniform", "normal"),
    *("relu6", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "rrelu", "elu", "selu", "celu", "gelu", "silu"),
    *("mish", "softplus", "softsign", "log_sigmoid", "tanhshrink", "threshold"),
}
OPERATORS = {"radd", "rsub", "rmul", "rdiv", "rpow", "truediv", "rtruediv", "iadd", "isub", "imul", "idiv", "itruediv"}
VIEWS = {"permute", "transpose", "swapaxes", "movedim", "moveaxis", "t", "T", "mT", "getitem", "select", "narrow"}
VIEWS |= {"expand", "expand_as", "squeeze", "unsqueeze", "unbind", "split"}
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min", "var", "std", "norm", "linalg_vector_norm", "linalg_norm"}
SPATIAL = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "lp_pool", "interpolate", "upsample")
READ_VALUES = {"setitem", "numpy", "array", "tolist"}
"""Of the calls that return no tensor, the others only ask for a shape, a type or the like."""


class Channels(NamedTuple):
    axis: int
    ids: np.ndarray


class Unfollowed(Exception):
    """A rule does not cover this call."""


def trace(model: nn.Module, run: Callable[[nn.Module], Any]) -> Graph:
    """`run` calls the model, which is in eval mode afterwards. The MACs are those in eval mode."""
    tracer = Tracer(model)
    hook = model.register_forward_hook(lambda _, __, outputs: tracer.keep(outputs, OUTPUT))
    with hook, torch.no_grad(), sdpa_kernel(SDPBackend.MATH):  # the counter misses the fused attention of CPUs
        for training in (True, False):  # some layers run in only one
            model.train(training)
            tracer.begin()
            with FlopCounterMode(display=False) as counter, Intercepted(tracer.follow):
                values = run(model)
            tracer.keep(values, OUTPUT)
    graph = tracer.graph()
    return replace(graph, other_macs=max(0, counter.get_total_flops() // 2 - graph.macs))


class Tracer:
    def __init__(self, model: nn.Module) -> None:
        self._names, self._ties = names_by_id(model), Ties()
        self._axes: dict[Axis, np.ndarray] = {}
        self._layers: dict[str, Layer] = {}
        self._kept: list[tuple[np.ndarray, str]] = []
        self._kept_weights: dict[str, str] = {}
        self._labels: dict[int, tuple[Tensor, Channels]] = {}  # holds the tensor, so that its id is not used again
        self._of_weights: dict[int, tuple[Tensor, set[str]]] = {}  # results of weights alone, and their names

    def begin(self) -> None:
        self._labels.clear()
        self._of_weights.clear()
        self._layers = {name: replace(layer, uses=0) for name, layer in self._layers.items()}

    def graph(self) -> Graph:
        units = self._ties.units()
        weights = [(ids, why) for (name, _), ids in self._axes.items() if (why := self._kept_weights.get(name))]
        whole = {unit: why for ids, why in reversed(self._kept + weights) for unit in units[ids].tolist()}
        return Graph({axis: units[ids] for axis, ids in self._axes.items()}, self._layers, whole, 0)

    def keep(self, tree: Any, why: str) -> None:
        for tensor in tensors_in(tree):
            if name := self._names.get(id(tensor)):
                self._kept_weights.setdefault(name, why)
            elif channels := self._channels(tensor):
                self._kept.append((channels.ids, why))
            else:
                self._kept_weights = dict.fromkeys(self._weights_in(tensor), why) | self._kept_weights

    def follow(self, call: Call) -> Any:
        result = call.run()
        if tensors_in(result) or call.name in READ_VALUES:
            deferred = self._defer(call, result)
            try:
                self._rule(call.name)(call, result)
            except Unfollowed:
                if not deferred:
                    self.keep((call.arguments, call.keywords), f"its channels go through {call.name}")
        return result

    def _defer(self, call: Call, result: Any) -> bool:
        """A function of weights alone binds them only where its result is used. A penalty, being one number, never."""
        names = [self._weights_in(operand) for operand in tensors_in((call.arguments, call.keywords))]
        outputs = tensors_in(result) if names and all(names) else []
        for output in outputs:
            if output.ndim or call.name not in REDUCTIONS:
                self._of_weights[id(output)] = output, set().union(*names)
        return bool(outputs)

    def _weights_in(self, tensor: Tensor) -> set[str]:
        if name := self._names.get(id(tensor)):
            return {name}
        return self._of_weights.get(id(tensor), (tensor, set()))[1]

    def _rule(self, name: str) -> Callable[[Call, Any], None]:
        rules: list[tuple[bool, Callable[[Call, Any], None]]] = [
            (name in LAYERS, self._layer),
            (name in ("batch_norm", "instance_norm", "group_norm", "prelu"), self._per_channel),
            (name in ("layer_norm", "rms_norm"), self._layer_norm),
            (name in SAME_SHAPE, self._same_shape),
            (name in VIEWS, self._view),
            (name in RESHAPES, self._reshape),
            (name in REDUCTIONS, self._reduction),
            (name in ("cat", "concat", "concatenate", "stack"), self._concatenation),
            (name == "chunk", self._chunk),
            (name == "pad", self._pad),
            (name in ("flip", "roll"), self._reordering),
            (name.startswith(SPATIAL), self._spatial),
            (name.startswith("new_"), lambda call, result: None),
            (name in OPERATORS or _is_pointwise(name), self._pointwise),
        ]
        if rule := next((rule for applies, rule in rules if applies), None):
            return rule
        raise Unfollowed

    def _label(self, tensor: Tensor, axis: int, ids: np.ndarray) -> None:
        self._labels[id(tensor)] = tensor, Channels(axis, ids)

    def _channels(self, tensor: Tensor) -> Channels | None:
        """A weight that has one long axis, such as a layer scale or a class token, has its channels there."""
        if id(tensor) in self._labels:
            return self._labels[id(tensor)][1]
        if id(tensor) in self._names and len(long := [axis for axis, size in enumerate(tensor.shape) if size > 1]) == 1:
            return Channels(long[0], self._weight(tensor, long[0]))
        return None

    def _only_channels(self, tensor: Tensor) -> Channels:
        if channels := self._channels(tensor):
            return channels
        raise Unfollowed

    def _weight(self, tensor: Tensor, axis: int) -> np.ndarray:
        if (key := (self._names[id(tensor)], axis)) not in self._axes:
            self._axes[key] = self._ties.new(tensor.shape[axis])
        return self._axes[key]

    def _fixed(self, count: int, why: str) -> np.ndarray:
        self._kept.append((ids := self._ties.new(count), why))
        return ids

    def _along(self, tensor: Tensor, axis: int, call: Call) -> np.ndarray:
        """The channels on this axis. Any on another axis stay whole."""
        if id(tensor) in self._names:
            return self._weight(tensor, axis)
        if (channels := self._channels(tensor)) and channels.axis == axis:
            return channels.ids
        self.keep(tensor, f"{call.name} takes another axis for the channels")
        return self._fixed(tensor.shape[axis], f"in {call.name}, its channels meet others that cannot be narrowed")

    def _in_step(self, ids: np.ndarray, parts: int) -> np.ndarray:
        """Equal parts stay equal if each loses the same places."""
        return self._ties.join(*ids.reshape(parts, -1))

    def _layer(self, call: Call, result: Tensor) -> None:
        x, weight, bias, groups = call.input, call.get(1, "weight"), call.get(2, "bias"), call.get(6, "groups", 1)
        if id(weight) not in self._names or weight.ndim < 2:
            raise Unfollowed
        axis, transposed = channel_axis(call), "transpose" in call.name
        inputs, (first, second) = self._along(x, axis, call), (self._weight(weight, each) for each in (0, 1))
        if depthwise := 1 < groups == len(inputs):
            outputs = inputs.repeat(result.shape[axis] // groups)
            self._ties.join(first, inputs if transposed else outputs)
        else:
            self._in_step(first, groups)
            self._ties.join(inputs, first if transposed else np.tile(second, groups))
            outputs = np.tile(second, groups) if transposed else first
        if bias is not None:
            self._ties.join(outputs, self._along(bias, 0, call))
        name, positions = self._names[id(weight)], x if transposed else result
        uses = positions.numel() // positions.shape[axis] * math.prod(weight.shape[2:])
        uses += self._layers[name].uses if name in self._layers else 0
        self._layers[name] = Layer(groups, transposed, depthwise, uses)
        if len(outputs) > 1:
            self._label(result, axis, outputs)
        else:
            self._kept.append((outputs, "it has one output channel"))

    def _with_weights(self, call: Call, result: Tensor, axis: int) -> np.ndarray:
        ids = self._along(call.input, axis, call)
        for weight in tensors_in((call.arguments, call.keywords)):
            if weight is not call.input and weight.numel() > 1:
                self._ties.join(ids, self._along(weight, 0, call))
        self._label(result, axis, ids)
        return ids

    def _per_channel(self, call: Call, result: Tensor) -> None:
        if result.ndim < 2:
            raise Unfollowed
        ids = self._with_weights(call, result, 1)
        if call.name == "group_norm":
            self._in_step(ids, call.get(1, "num_groups"))

    def _layer_norm(self, call: Call, result: Tensor) -> None:
        if len(call.get(1, "normalized_shape")) > 1:
            raise Unfollowed
        self._with_weights(call, result, result.ndim - 1)

    def _same_shape(self, call: Call, result: Tensor) -> None:
        if isinstance(call.input, Tensor) and result is not call.input:
            self._label(result, *self._only_channels(call.input))

    def _pointwise(self, call: Call, result: Tensor) -> None:
        if not isinstance(result, Tensor):
            raise Unfollowed
        operands = tensors_in((call.arguments, call.keywords))
        found = sorted(filter(self._channels, operands), key=lambda x: id(x) in self._names)
        if not found:
            raise Unfollowed
        back = self._only_channels(found[0]).axis - found[0].ndim  # broadcasting aligns the last axes
        ids = []
        for x in operands:
            if x.ndim >= -back and x.shape[back] == result.shape[back]:
                ids.append(self._along(x, x.ndim + back, call))
            else:
                self.keep(x, f"{call.name} takes another axis for the channels")
        self._label(result, result.ndim + back, self._ties.join(*ids))

    def _view(self, call: Call, result: Any) -> None:
        """The same call, on a tensor whose only stride is along the channels, shows where they go."""
        x, (axis, ids) = call.input, self._only_channels(call.input)
        if call.name != "expand_as" and len(tensors_in((call.arguments, call.keywords))) > 1:
            raise Unfollowed
        probe = x.new_empty(len(ids)).as_strided(x.shape, [int(each == axis) for each in range(x.ndim)])
        for output, seen in zip(tensors_in(result), tensors_in(call.run_on(probe)), strict=True):
            moved = [each for each, size in enumerate(seen.shape) if size > 1 and seen.stride(each)]
            if len(moved) != 1 or seen.shape[moved[0]] != len(ids):
                raise Unfollowed
            self._label(output, moved[0], ids)

    def _reshape(self, call: Call, result: Tensor) -> None:
        """Channels may merge with other axes, as in a flatten, but not be split, as into the heads of attention."""
        axis, ids = self._only_channels(call.input)
        start = math.prod(call.input.shape[:axis])
        for new, size in enumerate(result.shape):
            before = math.prod(result.shape[:new])
            if start % before == 0 and before * size % (start * len(ids)) == 0:
                inner = before * size // (start * len(ids))
                return self._label(result, new, np.tile(ids.repeat(inner), start // before))
        self.keep(call.input, f"{call.name} splits its channels, as into the heads of attention")

    def _reduction(self, call: Call, result: Any) -> None:
        x, dims = call.input, call.get(2 if "norm" in call.name else 1, "dim", call.keywords.get("axis"))
        if isinstance(dims, Tensor):
            return self._pointwise(call, result)
        axis, ids = self._only_channels(x)
        if dims is None or isinstance(dims, bool):
            raise Unfollowed
        dims = _axes_of(dims, x)
        for output in tensors_in(result):
            if axis not in dims:
                self._label(output, axis - (output.ndim < x.ndim) * sum(each < axis for each in dims), ids)
            elif call.name not in ("mean", "var", "std") or output.ndim < x.ndim:  # else a hand-written normalisation
                raise Unfollowed

    def _concatenation(self, call: Call, result: Tensor) -> None:
        parts, dim = list(call.input), call.get(1, "dim", call.keywords.get("axis", 0)) % result.ndim
        axis = next((channels.axis for x in parts if (channels := self._channels(x))), None)
        if axis is None or len({x.ndim for x in parts}) > 1:
            raise Unfollowed
        ids = [self._along(x, axis, call) for x in parts]
        if call.name == "stack":
            self._label(result, axis + (dim <= axis), self._ties.join(*ids))
        else:
            self._label(result, axis, np.concatenate(ids) if dim == axis else self._ties.join(*ids))

    def _chunk(self, call: Call, result: tuple[Tensor, ...]) -> None:
        axis, ids = self._only_channels(call.input)
        if call.get(2, "dim", 0) % call.input.ndim != axis:
            return self._view(call, result)
        if len(ids) % call.get(1, "chunks"):
            raise Unfollowed
        ids = self._in_step(ids, len(result))
        for part in result:
            self._label(part, axis, ids)

    def _pad(self, call: Call, result: Tensor) -> None:
        axis, ids = self._only_channels(call.input)
        sides = [*call.get(1, "pad"), *[0] * 2 * result.ndim][2 * (result.ndim - 1 - axis) :][:2]
        if min(sides) < 0 or (any(sides) and call.get(2, "mode", "constant") != "constant"):
            raise Unfollowed
        left, right = (self._fixed(side, "its channels meet a fixed number of padded ones") for side in sides)
        self._label(result, axis, np.concatenate([left, ids, right]))

    def _reordering(self, call: Call, result: Tensor) -> None:
        axis, ids = self._only_channels(call.input)
        dims = call.keywords.get("dims", call.arguments[1 + (call.name == "roll") :])
        if not (dims := _axes_of(dims, result)) or axis in dims:
            raise Unfollowed
        self._label(result, axis, ids)

    def _spatial(self, call: Call, result: Any) -> None:
        axis, ids = self._only_channels(call.input)
        if axis != 1 or call.input.ndim < 3 or tensors_in(result)[0].shape[1] != len(ids):
            raise Unfollowed
        self._label(tensors_in(result)[0], axis, ids)


def _axes_of(dims: Any, x: Tensor) -> list[int]:
    return (np.ravel(dims) % x.ndim).tolist()


@cache
def _is_pointwise(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if operator is not None and hasattr(operator, "overloads") else []
    return any(torch.Tag.pointwise in getattr(operator, overload).tags for overload in overloads)
