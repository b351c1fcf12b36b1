"""Run a program by Treadle, by the plain loop, and by Treadle with stops, and compare the three."""

import os
import signal
import warnings
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from differential.plain_loop import PlainLoop, steps_of
from differential.program import simpler
from differential.treadle_loop import Stopped, TreadleLoop

import treadle

DEVICE = os.environ.get("TREADLE_TEST_DEVICE", "cpu")
JITTERED_RUNS, MARGIN = 4, 4
MATCHES, SENSITIVE, REFUSED, TORCH_REFUSES = (
    "matches",
    "matches, with rounding magnified",
    "refused",
    "torch refuses it",
)


class Mismatch(AssertionError):
    """Its first argument names the comparison."""


def rounding_of(program):
    """The unit of rounding of the program's coarsest arithmetic, and how many of them a result may be off by."""
    features = program.features
    if features & {"bfloat16", "bfloat16_layer", "bf16", "Muon"}:  # Muon orthogonalises in bfloat16
        return 2**-8, 2
    if "fp16" in features:
        return 2**-11, 2
    # Some of torch's optimizers keep a learning rate or a count in float32.
    return (2**-24, 100) if features & {"float32", "tensor_lr", "ASGD", "NAdam"} else (2**-53, 10_000)


def check(program, device=DEVICE):
    """Raises if Treadle is wrong, and otherwise says how the program fared."""
    with warnings.catch_warnings(action="ignore"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        loop = TreadleLoop(program, device)
        try:
            result = loop.run()
        except Exception as error:
            if program.must_be_refused and isinstance(error, treadle.UsageError):
                return REFUSED
            if torch_refuses(program, device):
                return TORCH_REFUSES
            raise
        if program.must_be_refused:
            raise Mismatch("refusal", "a masked mean plus another term was joined by a guessed count")
        if program.stops:
            compare_resumed(program, device, result)
        if program.compile and program.style == "fit" and not (program.changes or program.schedule == "own_scheduler"):
            several = TreadleLoop(program, device, hooked=False).run()  # with no hook, a call takes several steps
            if apart := {
                name: d for name, d in distances("calls", numbers_of(several), numbers_of(result)).items() if d > 0
            }:
                raise Mismatch("calls", f"several steps in a call differ from single ones: {apart}")
        order = order_over_ranks(loop.hook.order) if program.ranks > 1 else loop.hook.order
        check_order(program, order)
        return compare_with_plain(program, device, result, order, loop.hook.rng_states)


def torch_refuses(program, device):
    try:
        PlainLoop(program, device, [batches for _, batches in steps_of(program)[:-1]], {}).run()
    except (RuntimeError, ValueError):
        return True
    return False


def order_over_ranks(own):
    """A rank without rows of its own repeats the first rank's."""
    dist.all_gather_object(orders := [None] * dist.get_world_size(), own)
    return [
        [list(dict.fromkeys(row for share in shares for row in share)) for shares in zip(*step, strict=True)]
        for step in zip(*orders, strict=True)
    ]


def check_order(program, order):
    """Batches have the plain loop's sizes, and no row comes twice in an epoch."""
    steps, seen = steps_of(program)[:-1], set()
    expected = [batches for _, batches in steps]
    if not program.shuffle and order != expected:
        raise Mismatch("order", f"the batches were {order}, not {expected}")
    for batches, (epoch, unshuffled) in zip(order, steps, strict=True):
        count, rows = len(seen), [(epoch, row) for batch in batches for row in batch]
        seen.update(rows)
        if list(map(len, batches)) != list(map(len, unshuffled)) or len(seen) != count + len(rows):
            raise Mismatch("order", f"the batches were {order}, which is no shuffle of {expected}")


def numbers_of(result):
    logged = {f"{name} at step {step}": value for step, row in result.history.items() for name, value in row.items()}
    logged = {name: torch.nan if value is None else value for name, value in logged.items()}
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in logged.items()} | result.tensors


def distances(comparison, first, second):
    """The largest difference in each tensor."""
    if first.keys() != second.keys():
        raise Mismatch(comparison, f"only one has {sorted(first.keys() ^ second.keys())}")
    for name in first:
        if (first[name].dtype, first[name].shape) != (second[name].dtype, second[name].shape):
            raise Mismatch(comparison, f"{name} is {first[name]}, not {second[name]}")
    return {name: (first[name] - second[name]).abs().max().item() for name in first}


def compare_with_plain(program, device, result, order, rng_states):
    """Where the tight bound fails, the plain loop shows by how much this program magnifies a gradient's rounding."""
    expected = numbers_of(PlainLoop(program, device, order, rng_states).run())
    unit, units = rounding_of(program)
    allowed = {name: unit * units * value.abs().max().item() for name, value in expected.items()}
    allowed |= {name: 0 for name in expected if name.startswith(("step of", "passes")) or "num_batches" in name}
    if device != "cpu" and unit > 2**-53:  # CUDA's fused Adam takes 1 - 0.999 in float32, which is off by 1.3e-5
        for name in (name for name in allowed if "avg_sq" in name):
            allowed[name] += 2**-16 * expected[name].abs().max().item()
    found = distances("plain loop", numbers_of(result), expected)
    for attempt in range(JITTERED_RUNS + 1):
        if not (wrong := [name for name in found if not found[name] <= allowed[name]]):
            return SENSITIVE if attempt > 1 else MATCHES
        if attempt < JITTERED_RUNS:
            jittered = PlainLoop(program, device, order, rng_states, 2 * unit, attempt).run()
            for name, spread in distances("plain loop", numbers_of(jittered), expected).items():
                allowed[name] = max(allowed[name], MARGIN * spread)
    told = [f"{name} is off by {found[name]:.3g} ({allowed[name]:.2g} allowed)" for name in wrong[:3]]
    raise Mismatch("plain loop", "; ".join(told))


def compare_resumed(program, device, straight):
    with scratch_folder(program) as folder:
        for way, step in program.stops:
            if way == "kill" and device == "cpu":
                run_until_killed(TreadleLoop(program, device, folder, (way, step)))
                continue
            stop = ("error" if way == "kill" else way, step)  # a GPU cannot be used after a fork
            with suppress(Stopped, SystemExit):
                TreadleLoop(program, device, folder, stop).run()
                if "validation_error" not in program.features:  # which may have passed this step
                    raise Mismatch("resume", f"the run did not stop at {stop}")
        resumed = (last := TreadleLoop(program, device, folder)).run()
        saved = treadle.open(folder).weights(name="model")
    left = {name: each.cpu() for name, each in last.objects.model.state_dict().items()}
    saved |= {name: saved[name].to(left[name]) for name in saved.keys() & left.keys()}  # averages are stored wider
    for comparison, pair in {"resume": map(numbers_of, (resumed, straight)), "saved weights": (saved, left)}.items():
        if wrong := {name: distance for name, distance in distances(comparison, *pair).items() if distance != 0}:
            raise Mismatch(comparison, "; ".join(f"{name} is off by {wrong[name]:.3g}" for name in list(wrong)[:3]))


@contextmanager
def scratch_folder(program):
    """Outside the repository, whose diff each start would record. Ranks share the folder that they were started in."""
    if program.ranks > 1:
        yield f"run-{program.seed}"
    else:
        with TemporaryDirectory() as folder, chdir(folder):
            yield "run"


def run_until_killed(loop):
    if not (child := os.fork()):
        try:
            loop.run()
        except BaseException as error:
            Path("error.txt").write_text(repr(error))
        finally:
            os._exit(1)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
        told = Path("error.txt").read_text() if Path("error.txt").exists() else "no error"
        if told != "no error" or "validation_error" not in loop.program.features:
            raise Mismatch("resume", f"the run ended before its kill, with {told}")


def failure_of(program, device):
    try:
        check(program, device)
    except Exception as error:
        return error
    return None


def kind_of(error):
    return error.args[0] if isinstance(error, Mismatch) else type(error).__name__


def shrink(program, error, device=DEVICE):
    """The simplest program found that fails in the same way, and its error."""
    tried = set()
    while program.ranks == 1 and not program.compile:
        for less in simpler(program):
            if (change := frozenset(vars(less).items() - vars(program).items())) not in tried:
                tried.add(change)
                if (failure := failure_of(less, device)) and kind_of(failure) == kind_of(error):
                    program, error = less, failure
                    break
        else:
            break
    return program, error


def describe(program, error, device=DEVICE):
    told = error.args[1] if isinstance(error, Mismatch) else str(error)
    return f'{kind_of(error)}: {told}\n  python -m bench.checks.differential --device {device} --program "{program}"'
