"""Configs as people pass them."""

from argparse import Namespace
from pathlib import Path

import pytest
import torch
from harness import assert_identical, loss, net, train
from harness import table as rows

import treadle


class Net(torch.nn.Sequential):
    def __init__(self, args):
        super().__init__(*net())
        self.args = args


def script(form=vars, **given):
    defaults = {"out": "runs/a", "n_epochs": 2, "num_workers": 0, "restart": False, "fork": None, "depth": 2}
    args = Namespace(**defaults | {"sizes": [4, 8], "seed": 1, "scale": 1.0} | given)
    keywords = {"epochs": args.n_epochs, "workers": args.num_workers, "restart": args.restart, "fork": args.fork}

    def scaled(model, batch):
        return args.scale * loss(model, batch)["loss"]

    return train(args.out, model=Net(args), loss=scaled, seed=args.seed, config=form(args), **keywords)


@pytest.mark.parametrize("form", [vars, lambda args: args])
def test_values_that_repeat_keywords_follow_their_rules(form):
    script(form, restart=True)
    Path("runs/a").rename("moved")
    run = script(form, out=Path("moved"), n_epochs=4, num_workers=1)
    assert_identical(run, script(out="whole", n_epochs=4))
    assert (run[2].config["n_epochs"], run[2].config["sizes"]) == (4, [4, 8])
    assert script(form, out="fork", fork="moved", n_epochs=5, depth=3)[2].parent["changes"] == {"config.depth": [2, 3]}
    with pytest.raises(treadle.Changed, match="epochs was 4 and is now 1"):
        script(form, out="moved", n_epochs=1)


def test_a_value_that_only_happens_to_equal_one_is_compared():
    script(warmup_epochs=2, model="a")
    with pytest.raises(treadle.Changed, match=r"allow=\['config.depth', 'config.warmup_epochs', 'config.model'\]"):
        script(n_epochs=4, depth=4, warmup_epochs=4, model="b")


def test_a_sweeps_seeds_share_a_row_and_lists_stay_lists():
    runs = {
        (size, seed): script(out=f"sweep/{size}-{seed}", exp_name=f"{size}-{seed}", sizes=[size], seed=seed)[2]
        for size in (4, 8)
        for seed in (1, 2)
    }
    losses = [[runs[size, seed].metrics["train/loss"] for seed in (1, 2)] for size in (4, 8)]
    Path("sweep").rename("moved")
    table = treadle.table("moved")
    frame = table.to_pandas()
    assert table.by == ["sizes"] and frame["sizes"].tolist() == [[4], [8]] and frame["count"].tolist() == [2, 2]
    assert frame["train/loss mean"].tolist() == pytest.approx([sum(pair) / 2 for pair in losses])
    assert treadle.table("moved", by="out").to_pandas()["train/loss deviation"].isna().all()


def test_values_that_repeat_triggers_the_seed_or_a_place_in_the_run_do_too():
    def go(seed, every, steps, **more):
        config = {"log_interval": every, "eval_steps": every, "random_seed": seed} | more
        config["callbacks"] = {"dirpath": f"sweep/{seed}/checkpoints", "log_file": f"./sweep/{seed}/outputs/log.txt"}
        keywords = {"log": every, "validate": treadle.At(0) | every, "valid": rows(8), "config": config}
        train(f"sweep/{seed}", seed=seed, steps=steps, **keywords)

    go(1, 2, 2), go(1, 1, 4), go(2, 1, 4)
    assert [len(row.runs) for row in treadle.table("sweep").rows] == [2]
    with pytest.raises(treadle.Changed, match=r"config\.log was unset"):
        go(2, 1, 5, log=True)
