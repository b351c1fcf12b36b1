"""`Collect` with scikit-learn and sacrebleu, and `Collect` and `all_gather` on three ranks."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from harness import net, table, train
from sklearn import metrics
from test_examples import example
from torch.testing import assert_close
from torch.utils.data import DataLoader

import treadle
from treadle import Collect


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_scikit_learn_gets_what_one_pass_over_the_data_gives(precision):
    def score(model, batch):
        logits, y = model(batch[0]), batch[1]
        return {
            "auc": Collect(y == 0, logits[:, 0], then=metrics.roc_auc_score),
            "report": Collect(y, logits.argmax(1), then=report),
            "confusion": Collect(y, logits.argmax(1), then=metrics.confusion_matrix),
        }

    def report(y, found):
        return metrics.classification_report(y, found, output_dict=True, zero_division=0)

    model, (x, y) = net(), table(65)
    scores = treadle.evaluate(model, score, (x, y), batch_size=8, precision=precision)
    with torch.no_grad(), torch.autocast("cpu", enabled=precision == "bf16"):
        logits = model(x).float()
    assert scores["auc"] == metrics.roc_auc_score(y == 0, logits[:, 0])
    assert scores["report/macro avg/f1-score"] == metrics.f1_score(y, logits.argmax(1), average="macro")
    assert scores["confusion"] == metrics.confusion_matrix(y, logits.argmax(1)).tolist()


def test_a_compiled_loss_collects_as_an_eager_one_does():
    def loss(model, batch):
        logits, y = model(batch[0]), batch[1]
        return {"loss": F.cross_entropy(logits, y), "auc": Collect(y == 0, logits[:, 0], then=metrics.roc_auc_score)}

    runs = [train(str(each), table(48), model=net(), loss=loss, compile=each, steps=9)[2] for each in (True, False)]
    assert "eager" not in Path("True/log.txt").read_text()
    assert_close(*([row["train/auc"] for row in run.history] for run in runs))


def test_bleu_is_that_of_the_whole_corpus():
    draw = random.Random(0)
    wanted = [" ".join(draw.choices("abcdefg", k=draw.randint(4, 12))) for _ in range(23)]
    said = [text.replace("a", "b")[: draw.randint(5, 30)] for text in wanted]

    def score(batch):
        return {"bleu": Collect(*batch, then=lambda said, wanted: sacrebleu.corpus_bleu(said, [wanted]).score)}

    valid = DataLoader(list(zip(said, wanted, strict=True)), batch_size=5)
    run = train("run", valid=valid, score=score, best="max:valid/bleu", steps=2)[2]
    assert run.best["max:valid/bleu"]["value"] == sacrebleu.corpus_bleu(said, [wanted]).score > 10


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    flags = ["--nproc-per-node", "3", "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
    flags += ["--rdzv-endpoint", "127.0.0.1:0", Path(__file__).with_name("collect_on_ranks.py")]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "torch.distributed.run", *flags]
    subprocess.run(command, cwd=folder, env=os.environ | settings, check=True, timeout=300)
    return [torch.load(folder / f"results-{rank}.pt") for rank in range(3)]


def test_ranks_collect_each_sample_once_and_in_order(ranks):
    for own in ranks:
        scores, row, short = own["collected"]
        for found, prefix in (scores[0], ""), (scores[1], ""), (row, "train/"), (row, "valid/"):
            assert found[f"{prefix}seen/rows"] == list(range(41))
            assert found[f"{prefix}seen/texts"] == " ".join(f"t{row}" for row in range(41))
        assert short["train/seen/rows"] == list(range(24))
        assert own["accumulated"] == [list(range(41))] * 2
        assert own["own_streams"] == [1, 11, 2, 12, 2, 12]


@pytest.mark.parametrize(("case", "accumulate", "valid"), [(0, 1, 10), (1, 1, 11), (2, 2, 10)])
def test_gathered_negatives_give_the_steps_of_a_plain_loop(ranks, case, accumulate, valid):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def mean_loss(rows):
        logits = [model(x) @ model(x.flip(1)).T for x in rows.split(8)]
        return sum(F.cross_entropy(each, torch.arange(len(each)), reduction="sum") for each in logits) / len(rows)

    for rows in table(42)[0].split(8 * accumulate):
        optimizer.zero_grad()
        mean_loss(rows).backward()
        optimizer.step()
    for own in ranks:
        assert_close(
            own["gathered"][case], (model.state_dict(), mean_loss(table(valid, 1)[0]).item()), rtol=1e-4, atol=1e-5
        )


def test_the_contrastive_example_trains_on_ranks_as_in_one_process(ranks):
    assert_close(ranks[2]["example"], example("contrastive")["model"].cpu().state_dict(), rtol=0, atol=2e-3)
