"""The examples that show other libraries' objects, or scores over all samples. They are run as in test_examples.py."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from test_examples import checked
from torch.testing import assert_close
from torch_geometric.data import Batch


def test_a_lightning_module_trains_as_under_its_own_trainer():
    script = checked("lightning_module", 30, 21)
    torch.manual_seed(0)
    theirs = script["Classifier"]()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", **quiet)
    trainer.fit(theirs, script["train"], script["valid"])
    assert_close(script["model"].cpu().state_dict(), theirs.state_dict(), rtol=0, atol=1e-4)
    for name in ("val_loss", "f1", "first_confidence"):
        assert script["run"].metrics[f"valid/{name}"] == pytest.approx(trainer.callback_metrics[name].item(), rel=1e-4)
    assert script["run"].metrics["train/accuracy"] > 0.9


def test_the_contrastive_loss_is_infonce_over_the_whole_batch():
    script = checked("contrastive", 20, 15)
    model = script["model"].cpu()

    def similarity(halves):
        top, bottom = (F.normalize(model[name](half / 255)) for name, half in zip(model, halves, strict=True))
        return top @ bottom.T / 0.1

    batch = [half[:512] for half in script["train"]]
    losses = script["loss"](model, batch), F.cross_entropy(similarity(batch), torch.arange(512))
    assert_close(*(torch.autograd.grad(each, model.parameters()) for each in losses))
    nearest = similarity(script["valid"]).topk(10).indices
    recall = (nearest == torch.arange(len(nearest))[:, None]).any(1).double().mean().item()
    assert script["run"].metrics["valid/recall/at_10"] == pytest.approx(recall, abs=0.005)
    assert recall > 5 * 10 / len(nearest)  # five times chance


def test_dqn_learns_the_values_of_the_shortest_path():
    script = checked("dqn", 130, 100)
    assert [move.reward for move in script["path"]] == [0, 0, 0, 0, 0, 1]
    values = script["model"].cpu()(torch.tensor([move.position for move in script["path"]])).amax(1)
    assert values.tolist() == pytest.approx([0.9**left for left in range(5, -1, -1)], abs=0.03)


def test_the_graph_net_is_scored_over_all_graphs():
    script = checked("graph_net", 30, 26)
    graphs, scores = script["dataset"][400:], script["run"].metrics
    logits = torch.cat([script["model"].cpu()(Batch.from_data_list([graph])) for graph in graphs])
    rings = torch.cat([graph.y for graph in graphs]).bool()
    assert scores["valid/loss"] == pytest.approx(F.binary_cross_entropy_with_logits(logits, rings.float()).item(), 1e-4)
    assert scores["valid/auc"] == pytest.approx((logits[rings, None] > logits[~rings]).double().mean().item(), abs=2e-3)
    assert scores["valid/auc"] > 0.9
