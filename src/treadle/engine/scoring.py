"""Running a model over data without training it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from treadle.data.adapters import as_source
from treadle.data.arrays import Arrays
from treadle.data.base import Reading, Source
from treadle.data.batches import count_samples, needs_moving, to_device
from treadle.data.datasets import Indexed
from treadle.data.rng import fork_rng, others_drew, reseed, reseed_torch
from treadle.display.images import Image
from treadle.engine import hardware
from treadle.engine.inference import compiled
from treadle.engine.joining import joined
from treadle.engine.kernels import Kernels, usual_layout
from treadle.engine.options import Options
from treadle.engine.ranks import Ranks
from treadle.engine.state import State, modes_kept
from treadle.errors import UsageError
from treadle.metrics.values import Carry, as_values, frozen
from treadle.metrics.window import Window
from treadle.trees import on_tensors

KEYWORDS = ("batch_size", "device", "precision", "workers", "seed", "compile")


class Sets:
    """Several named data sets, each scored for itself: `Sets(city=a, night=b)`."""

    def __init__(self, **sets: Any) -> None:
        if not sets:
            raise UsageError("Sets needs at least one named data set")
        self.sets = sets


def sources_of(data: Any) -> dict[str, Source]:
    """Each source under the prefix of its scores."""
    return (
        {f"{name}/": as_source(each) for name, each in data.sets.items()}
        if isinstance(data, Sets)
        else {"": as_source(data)}
    )


class Scorer:
    """Calls a function on each batch in eval mode under `no_grad`, with the same random stream every time."""

    def __init__(self, modules: Iterable[nn.Module], reading: Reading, precision: str, compile: bool = False) -> None:
        self._modules, self._precision, self._compile = list(modules), precision, compile
        self._reading = replace(reading, shuffle=False, training=False)
        self._kernels = Kernels(self._modules, reading.device, precision)
        self.shown: dict[str, str | Image] = {}
        """The first image or text that each name was given."""

    def outputs(self, function: Callable[[Any], Any], source: Source) -> Iterator[tuple[Any, int | None]]:
        reading = self._reading
        # Slicing draws nothing, so Python's and NumPy's generators are seeded again only if the first call used them.
        self._seeds_all, moves = type(source) is not Arrays, True
        for index, (batch, samples) in enumerate(source.read(reading, 0, 0)):
            moves = moves if index else needs_moving(batch, reading.device)
            batch = to_device(batch, reading.device) if moves else batch
            output = self._call(function, batch, index)
            if not (index or self._seeds_all):
                self._seeds_all = others_drew("score", reading.seed, index, reading.rank)
            yield output, count_samples(batch) if samples is None else samples
            if self._compile and not index:
                function = compiled(function, batch, reading.device, self._precision)
        source.end_epoch()

    def _call(self, function: Callable[[Any], Any], batch: Any, index: int) -> Any:
        seed = reseed if self._seeds_all or not index else reseed_torch
        seed("score", self._reading.seed, index, self._reading.rank)
        try:
            with hardware.autocast(self._reading.device, self._precision):
                return (self._kernels.run if index else self._kernels.run_watched)(function, batch)
        except RuntimeError as error:
            if "does not require grad" in str(error):
                error.add_note("Scoring runs under no_grad. For derivatives, put @torch.enable_grad() on the function.")
            if not self._kernels.give_way(error):
                raise
        return self._call(function, batch, index)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with modes_kept(self._modules), torch.no_grad(), fork_rng():
            for module in self._modules:
                module.eval()
            yield
        torch.clear_autocast_cache()
        for part in chain.from_iterable(module.modules() for module in self._modules):
            if hasattr(type(part), "reshard"):  # FSDP would keep these weights gathered for a backward pass
                part.reshard()  # type: ignore[operator]

    def scores(self, score: Callable[[Any], Any], sources: Mapping[str, Source], state: State | None) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for prefix, source in sources.items():
            window = Window(fold_after=8)  # small tensors that wait for long pin the heap between activations
            with self.evaluating(), _own_carry(state) as carried:
                for returned, samples in self.outputs(score, source):
                    for name, value in as_values(returned).items():
                        if type(value) is Tensor and value.is_cpu:
                            window.add(name, value, samples)
                        elif type(value) is Carry:
                            carried[name] = value.value
                        elif isinstance(value, str | Image):
                            self.shown.setdefault(prefix + name, value)
                        elif value is not None:
                            window.add(name, frozen(value), samples)
            scores = window.read(self._reading.gather if self._reading.ranks > 1 else None)
            if not scores:
                hint = ": an iterator can be read only once, so pass what makes it" if source.caveat else ""
                raise UsageError(f"the data {prefix[:-1] or 'to score'} gave no values{hint}")
            found |= {prefix + name: value for name, value in scores.items()}
        return found


@contextmanager
def _own_carry(state: State | None) -> Iterator[dict[str, Any]]:
    """The state's dict with carried values as they were on entry. Afterwards it is as before."""
    values = state.values if state else {}
    before = dict(values)
    for name in state.carried if state else ():
        assert state
        values[name] = on_tensors(torch.clone, state.initial.get(name))
    try:
        yield values
    finally:
        values.clear()
        values.update(before)


def evaluate(
    model: nn.Module,
    loss: Callable[[Any, Any], Any],
    data: Any,
    *,
    state: dict[str, Any] | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """The values of `loss(model, batch)` over all the data. `state` is where a `Carry` is handed on.

    Keywords: `batch_size`, `device` (by default, where the model is), `precision`, `workers`, `seed` and `compile`.
    """
    sources = sources_of(data)
    with _scorer(model, sources.values(), **keywords) as (scorer, _):
        return scorer.scores(partial(loss, model), sources, None if state is None else State(state))


def predict(model: nn.Module, function: Callable[[Any, Any], Any], data: Any, **keywords: Any) -> Any:
    """The outputs of `function(model, batch)`, joined in the data's order on the CPU. Keywords: see `evaluate`."""
    source = as_source(data)
    if isinstance(source, Indexed) and type(getattr(source.sampler, "sampler", None)) in (
        RandomSampler,
        SequentialSampler,
    ):
        source.sampler = BatchSampler(range(len(source.dataset)), source.sampler.batch_size, drop_last=False)  # type: ignore[union-attr]
    casts = keywords.get("precision", "fp32") != "fp32"

    def on_cpu(tensor: Tensor) -> Tensor:
        widened = casts and tensor.dtype in hardware.HALVES.values()
        if tensor.is_cpu and not widened:
            return usual_layout(tensor).clone()
        return usual_layout(tensor).to("cpu", torch.float32 if widened else None)

    with _scorer(model, [source], **keywords) as (scorer, ranks), scorer.evaluating():
        batches = enumerate(scorer.outputs(partial(function, model), source))
        mine = [(index, on_tensors(on_cpu, output), samples) for index, (output, samples) in batches if samples != 0]
        ordered = sorted(chain.from_iterable(ranks.gather(mine)), key=lambda pair: pair[0])
    if not ordered:
        raise UsageError("the data gave no batches")
    _, outputs, counts = zip(*ordered, strict=True)
    return joined(outputs, counts)


@contextmanager
def _scorer(model: nn.Module, sources: Iterable[Source], **keywords: Any) -> Iterator[tuple[Scorer, Ranks]]:
    for name in keywords.keys() - KEYWORDS:
        raise UsageError(f"there is no keyword {name!r} here; there are {', '.join(KEYWORDS)}")
    options = Options(steps=1, **keywords)
    own = next(chain(model.parameters(), model.buffers()), torch.zeros(())).device
    place = hardware.pick_device(options.device or own)
    if options.device is not None:
        model.to(place)
    ranks = Ranks(place)
    reading = Reading(
        seed=options.seed or 0,
        batch_size=options.batch_size,
        workers=options.workers,
        device=place,
        rank=ranks.rank,
        ranks=ranks.size,
        gather=ranks.gather,
    )
    with ExitStack() as exits:
        exits.enter_context(hardware.current(place))
        exits.enter_context(hardware.heap_kept())
        for source in sources:
            exits.enter_context(closing(source))
        yield (
            Scorer([model], reading, hardware.pick_precision(options.precision, place), options.compile is True),
            ranks,
        )
