"""Generated programs, against a plain torch loop and with stops: `python -m bench.checks.differential`.

Each failure is cut down to the simplest program that shows it, and printed as a command that runs it again.
"""

import argparse
import ast
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))

from differential.check import DEVICE, check, describe, shrink
from differential.on_ranks import check_on_ranks
from differential.optimizers import OPTIONS
from differential.program import SEVERAL_A_CALL, Program, generate

from treadle.engine.compile.tape import Player

ONLY_SINGLE_STEPS = [
    *OPTIONS.keys() - {"SGD", "Adam", "AdamW"},
    "fp16",
    "bfloat16",
    "bfloat16_layer",
    "complex",
    "sparse_embedding",
]


def parse(text: str) -> Program:
    call = ast.parse(text, mode="eval").body
    return Program(**{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords})


def check_here(program: Program, device: str, shrinks: bool) -> tuple[str | None, str | None]:
    try:
        return check(program, device), None
    except Exception as error:
        return None, describe(*(shrink(program, error, device) if shrinks else (program, error)), device)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000, help="how many run eagerly in one process")
    parser.add_argument("--compiled", type=int, default=20, help="how many more are compiled")
    parser.add_argument("--several", type=int, default=20, help="how many more may take several steps in a call")
    parser.add_argument("--on-ranks", type=int, default=100, help="how many more run on two ranks")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--without", nargs="+", default=(), help="features to leave out, such as sparse_embedding")
    parser.add_argument("--shrink", type=int, default=20, help="how many failures are cut down")
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--program", type=parse, help="run this one alone, with its traceback")
    given = parser.parse_args()
    torch.set_num_threads(1)
    if program := given.program:
        outcome, failure = check_on_ranks([program], given.device)[0] if program.ranks > 1 else (None, None)
        print(failure or outcome or check(program, given.device))
        return bool(failure)

    samples = {"eager": (given.programs, {}), "compiled": (given.compiled, {"compile": True})}
    samples["compiled, on tensors"] = given.several, SEVERAL_A_CALL
    samples["on two ranks"] = given.on_ranks, {"ranks": 2}
    failures = 0
    for name, (count, fixed) in samples.items():
        without = [*given.without, *ONLY_SINGLE_STEPS * (fixed is SEVERAL_A_CALL)]
        programs = [generate(given.first + seed, without, **fixed) for seed in range(count)]
        on_ranks = check_on_ranks(programs, given.device) if programs and "ranks" in fixed else None
        tally: Counter[str] = Counter()
        for index, program in enumerate(programs):
            with patch.object(Player, "finish", autospec=True, side_effect=Player.finish) as calls:
                outcome, failure = (
                    on_ranks[index] if on_ranks else check_here(program, given.device, failures < given.shrink)
                )
            tally[(outcome or "FAILS") + ", in calls of several steps" * calls.called] += 1
            if failure:
                failures += 1
                print(failure, flush=True)
        if count:
            print(f"{count} {name}:", "; ".join(f"{number} {outcome}" for outcome, number in tally.most_common()))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
