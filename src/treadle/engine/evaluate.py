"""Running a model over data without training it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from treadle.data.adapters import as_source
from treadle.data.arrays import Arrays, is_columns
from treadle.data.base import Reading, Source
from treadle.data.batches import count_samples, to_device
from treadle.data.datasets import Indexed
from treadle.data.rng import fork_rng, others_drew, reseed, reseed_torch
from treadle.display.images import Image
from treadle.engine.backend import device as devices
from treadle.engine.backend.distributed import Ranks
from treadle.engine.backend.memory import retried_without_pools
from treadle.engine.backend.settings import warm_heap
from treadle.engine.channels_last import channels_last
from treadle.engine.counts import Watcher, paused_in_encoders
from treadle.engine.fsdp import refuse_unless_fsdp
from treadle.engine.gathering import Share
from treadle.engine.keywords import ScoringKeywords
from treadle.engine.modes import modes_kept
from treadle.engine.options import Options
from treadle.engine.state import State
from treadle.engine.update.micro_batches import Split
from treadle.errors import UsageError
from treadle.metrics.concat import concat
from treadle.metrics.values import Carry, Values, as_values, frozen
from treadle.metrics.window import Window
from treadle.runs.weights import is_sharded
from treadle.trees import on_tensors


class Sets:
    """Several named data sets, each scored for itself: `Sets(city=a, night=b)`."""

    def __init__(self, **sets: Any) -> None:
        if not sets:
            raise UsageError("Sets needs at least one named data set")
        self.sets = sets


def sources_of(data: Any, collate: Any) -> dict[str, Source]:
    """Each source under the prefix of its scores."""
    named = {f"{name}/": each for name, each in data.sets.items()} if isinstance(data, Sets) else {"": data}
    return {prefix: as_source(each, collate=None if _is_batched(each) else collate) for prefix, each in named.items()}


def _is_batched(data: Any) -> bool:
    """`collate` may be for the training data alone."""
    no_data = isinstance(data, list) and len(data) == 1 and data[0] is None
    return no_data or isinstance(data, DataLoader) or is_columns(data)


def reading_of(options: Options, seed: int, device: torch.device, ranks: Ranks) -> Reading:
    return Reading(
        seed=seed,
        batch_size=options.batch_size,
        workers=options.workers,
        device=device,
        rank=ranks.rank,
        ranks=ranks.size,
        gather=ranks.gather,
    )


class Scorer:
    """Calls a function on each batch in eval mode under `no_grad`, with the same random stream every time."""

    def __init__(
        self,
        modules: Iterable[nn.Module],
        reading: Reading,
        precision: str,
        compile: bool = False,
        split: Split = lambda batches, function: batches,
        between: Callable[[], None] | None = None,
    ) -> None:
        """`split` cuts batches into micro-batches. `between` is called before each batch, and may raise."""
        self._modules, self._precision, self._compile = list(modules), precision, compile
        self._reading, self._between = replace(reading, shuffle=False, training=False), between
        self._sharded = any(is_sharded(parameter) for module in self._modules for parameter in module.parameters())
        if self._sharded:
            refuse_unless_fsdp({type(module).__name__: module for module in self._modules})
        self._split = split
        self.shown: dict[str, str | Image] = {}
        """The first image or text that each name was given."""

    def outputs(
        self, function: Any, source: Source, counted: bool, limit: int | None = None
    ) -> Iterator[tuple[int, Any, int | None]]:
        """Each with its batch's index and its samples. If `counted`, it is the values and their denominators."""
        reading, device, self._watcher = self._reading, self._reading.device, Watcher()
        casting = devices.autocast(device.type, devices.HALF_TYPES.get(self._precision))
        # Slicing draws nothing, so Python's and NumPy's generators are seeded again only if the first call used them.
        seeds_all, call = type(source) is not Arrays, partial(self._counted, function) if counted else function
        for index, (batch, samples) in (batches := enumerate(islice(source.read(reading, 0, 0), limit))):
            if self._between:
                self._between()
            batch = to_device(batch, device)
            (reseed if seeds_all or not index else reseed_torch)("score", reading.seed, index, reading.rank)
            for piece, count in self._split([(batch, count_samples(batch) if samples is None else samples)], function):
                try:
                    self._samples = count
                    with casting, Share(count, reading.gather) if reading.ranks > 1 else nullcontext():
                        output = retried_without_pools(call, piece)
                except RuntimeError as error:
                    if "does not require grad" in str(error):
                        error.add_note("Scoring runs under no_grad. For derivatives, put @torch.enable_grad() on it.")
                    if reading.ranks > 1 and devices.is_oom(error) and not self._sharded:
                        deque(batches, 0)  # ranks may read a stream in step, and must stay so to try again
                    raise
                yield index, output, count
            if not (index or seeds_all):
                seeds_all = others_drew("score", reading.seed, index, reading.rank)
            if self._compile and not index:
                from treadle.engine.compile.inference import compiled

                call = compiled(function, batch, device, self._precision in devices.HALF_TYPES, counted, call)
        source.end_epoch()

    def _counted(self, function: Any, batch: Any) -> tuple[Values, dict[str, Any]]:
        if (counts := self._watcher.counts_for(batch, self._samples)) is None:
            return as_values(function(batch)), {}
        with counts:
            values = as_values(function(batch))
        return values, counts.denominators(values)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with modes_kept(self._modules), torch.no_grad(), fork_rng():
            for module in self._modules:
                module.eval()
            yield
        torch.clear_autocast_cache()
        for part in chain.from_iterable(module.modules() for module in self._modules if self._sharded):
            if hasattr(type(part), "reshard"):  # FSDP would keep these weights gathered for a backward pass
                part.reshard()  # type: ignore[operator]

    def scores(
        self, score: Any, sources: Mapping[str, Source], state: State | None, limit: int | None = None
    ) -> dict[str, Any]:
        """`limit` is the most batches that are read of each source."""
        found: dict[str, Any] = {}
        for prefix, source in sources.items():
            window, shown = Window(fold_after=8), len(self.shown)  # small tensors that wait for long pin the heap
            with self._agreed(), self.evaluating(), paused_in_encoders(self._modules), _own_carry(state) as carried:
                for index, (values, denominators), samples in self.outputs(score, source, True, limit):
                    for name, value in values.items():
                        count = denominators.get(name, samples) if samples != 0 else 0
                        if type(value) is Tensor and value.is_cpu:
                            window.add(name, value, count)
                        elif type(value) is Carry:
                            carried[name] = value.value
                        elif isinstance(value, str | Image):
                            self.shown.setdefault(prefix + name, value)
                        elif value is not None:
                            window.add(name, frozen(value), count, index)
            scores = window.read(self._reading.gather if self._reading.ranks > 1 else None)
            if not scores and len(self.shown) == shown:
                hint = ": an iterator can be read only once, so pass what makes it" if source.caveat else ""
                raise UsageError(f"the data {prefix[:-1] or 'to score'} gave no values{hint}")
            found |= {prefix + name: value for name, value in scores.items()}
        return found

    def _agreed(self) -> Any:
        """Ranks that score apart fail together, so that they can still save. Sharded ones would wait for ever."""
        return nullcontext() if self._reading.ranks == 1 or self._sharded else _failing_together(self._reading)


@contextmanager
def _failing_together(reading: Reading) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reading.gather((devices.is_oom(error), f"rank {reading.rank} failed: {type(error).__name__}: {error}"))
        raise
    for is_oom, message in filter(None, reading.gather(None)):
        raise (torch.OutOfMemoryError if is_oom else RuntimeError)(message)


@contextmanager
def _own_carry(state: State | None) -> Iterator[dict[str, Any]]:
    """The state's dict with carried values as they were on entry. Afterwards it is as before."""
    values = state.values if state else {}
    before = dict(values)
    if state:
        values |= {name: on_tensors(torch.clone, state.initial.get(name)) for name in state.carried}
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
    **keywords: Unpack[ScoringKeywords],
) -> dict[str, Any]:
    """The values of `loss(model, batch)` over all the data. `state` is where a `Carry` is handed on."""
    options = Options.of(keywords, ScoringKeywords.__annotations__)
    sources = sources_of(data, options.collate)
    with _scorer(model, sources.values(), options) as (scorer, _):
        return scorer.scores(partial(loss, model), sources, None if state is None else State(state))


def predict(
    model: nn.Module, function: Callable[[Any, Any], Any], data: Any, **keywords: Unpack[ScoringKeywords]
) -> Any:
    """The outputs of `function(model, batch)`, joined in the data's order on the CPU."""
    options = Options.of(keywords, ScoringKeywords.__annotations__)
    source = as_source(data, collate=options.collate)
    sampler = getattr(source.sampler, "sampler", None) if isinstance(source, Indexed) else None
    if isinstance(source, Indexed) and type(sampler) in (RandomSampler, SequentialSampler):
        source.sampler = BatchSampler(range(len(source.dataset)), source.sampler.batch_size, drop_last=False)  # type: ignore[union-attr]

    def on_cpu(tensor: Tensor) -> Tensor:
        widened = options.precision != "fp32" and tensor.dtype in devices.HALF_TYPES.values()
        tensor = tensor.contiguous() if tensor.ndim > 2 and tensor.layout == torch.strided else tensor
        return tensor.clone() if tensor.is_cpu and not widened else tensor.to("cpu", torch.float32 if widened else None)

    with _scorer(model, [source], options) as (scorer, ranks), scorer.evaluating():
        batches = scorer.outputs(partial(function, model), source, counted=False)
        mine = [(index, on_tensors(on_cpu, output), samples) for index, output, samples in batches if samples != 0]
        ordered = sorted(chain.from_iterable(ranks.gather(mine)), key=lambda pair: pair[0])
    if not ordered:
        raise UsageError("the data gave no batches")
    _, outputs, counts = zip(*ordered, strict=True)
    return concat(outputs, counts)


@contextmanager
def _scorer(model: nn.Module, sources: Iterable[Source], options: Options) -> Iterator[tuple[Scorer, Ranks]]:
    placed = devices.accelerator_of(chain(model.parameters(), model.buffers()), by_rank=False)
    named = options.named_device if placed else options.device
    device = devices.pick_device(named or placed or "cpu")
    if named is not None and not devices.is_spread(model):
        model.to(device)
    ranks, precision = Ranks(device), devices.pick_precision(options.precision, device)
    reading = reading_of(options, options.seed or 0, device, ranks)
    with devices.selected(device, precision), warm_heap(not options.plain), ExitStack() as exits:
        exits.enter_context(channels_last([model], options.channels_last, device, precision))
        for source in sources:
            exits.enter_context(closing(source))
        yield Scorer([model], reading, precision, options.compile is True), ranks
