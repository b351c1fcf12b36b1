"""What `deterministic` and TF32 change in the process, and what repeats because of it."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from gpu.devices import real_only
from gpu.programs import pooled
from harness import assert_identical, interrupted, net, table, train
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treadle

FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def attention_gradients(backend, way, deterministic):
    """Of the same inputs and weights, at each of six steps."""
    torch.manual_seed(0)
    model, x = nn.Linear(64, 3 * 128).cuda(), torch.randn(2, 4096, 64, device="cuda")
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=0), []

    def attend(x):
        with sdpa_kernel(backend), torch.autocast("cuda", torch.bfloat16):
            return F.scaled_dot_product_attention(*model(x).view(2, -1, 3, 2, 64).permute(2, 0, 3, 1, 4)).float()

    def loss(*_):
        return (checkpoint(attend, x, use_reentrant=False) if way == "checkpoint" else attend(x)).square().sum()

    keywords = {"steps": 6, "run": False, "quiet": True, "compile": False, "deterministic": deterministic}
    keywords["hooks"] = lambda step: gradients.append(model.weight.grad.clone())
    if way == "by hand":
        with treadle.Loop(state={"model": model, "optimizer": optimizer}, **keywords) as loop:
            for _ in loop:
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
    else:
        treadle.fit(model, loss, optimizer=optimizer, **keywords)
    return gradients


@real_only
@pytest.mark.parametrize("way", ["fit", "by hand", "checkpoint"])
@pytest.mark.parametrize("backend", FUSED_ATTENTION, ids=lambda backend: backend.name)
def test_fused_attention_repeats_bit_for_bit_only_when_asked(backend, way):
    for deterministic in (True, False):
        first, *later = attention_gradients(backend, way, deterministic)
        assert all(torch.equal(first, each) for each in later) == deterministic


@real_only
@pytest.mark.parametrize("backend", FUSED_ATTENTION, ids=lambda backend: backend.name)
def test_attention_is_torchs_own_again_after_the_run(backend):
    attention_gradients(backend, "fit", True)
    q = torch.randn(1, 2, 4096, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_warn_always(True)
    try:
        with sdpa_kernel(backend), pytest.warns(UserWarning, match="non-deterministic"):
            F.scaled_dot_product_attention(q, q, q).sum().backward()
    finally:
        torch.set_warn_always(False)
        torch.use_deterministic_algorithms(False)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_an_operator_with_no_deterministic_form_is_named_once_and_trains():
    with warnings.catch_warnings(record=True) as caught:
        model, _, run = train("run", model=pooled(), device="cuda", steps=5)
    said = [line for line in (run.path / "log.txt").read_text().splitlines() if "bit for bit" in line]
    assert len(said) == 1 and "adaptive_avg_pool2d_backward" in said[0]
    assert not [each for each in caught if "deterministic" in str(each.message)]
    expected = train(False, model=pooled(), steps=5)[0]
    assert_close(model.state_dict(), expected.state_dict(), check_device=False, rtol=0, atol=1e-3)


@pytest.mark.parametrize("chosen", [False, True])
def test_cudnn_benchmark_is_the_users_unless_the_run_is_deterministic(chosen, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", chosen)
    seen = []
    for deterministic in (False, True):
        keywords = {"deterministic": deterministic, "hooks": lambda step: seen.append(torch.backends.cudnn.benchmark)}
        train(False, device="cuda", steps=1, **keywords)
    assert [*seen, torch.backends.cudnn.benchmark] == [chosen, False, chosen]


def tf32_flags():
    """Torch refuses to read an old flag that disagrees with the new ones."""
    matmul = torch.backends.cuda.matmul
    readers = [lambda: matmul.fp32_precision, lambda: matmul.allow_tf32, torch.get_float32_matmul_precision]
    flags = [torch.backends.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision]
    for read in readers:
        try:
            flags.append(read())
        except RuntimeError:
            flags.append("refused")
    return flags


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("highest"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    ids=["nothing", "old tf32", "old ieee", "new ieee", "new tf32"],
)
def test_tf32_is_on_for_the_run_and_the_users_flags_come_back(choose):
    during = []
    try:
        choose()
        before = tf32_flags()
        train(False, device="cuda", steps=1, precision="tf32", hooks=lambda step: during.extend(tf32_flags()))
        assert during[2] == "tf32" and during.count("refused") <= before.count("refused")
        assert tf32_flags() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@real_only
def test_tf32_rounds_products_and_fp32_does_not():
    x, errors = torch.randn(512, 512, device="cuda"), []

    def measure(step):
        errors.append((x @ x - x.double() @ x.double()).abs().max().item())

    for precision in ("tf32", "fp32"):
        train(False, model=net(), device="cuda", steps=1, precision=precision, hooks=measure)
    assert errors[0] > 30 * errors[1]


def test_a_recurrent_layers_own_dropout_resumes():
    def go(run, hook=()):
        torch.manual_seed(0)

        def loss(model, batch):
            return F.cross_entropy(model(batch[0][:, :, None])[0][:, -1], batch[1])

        model = nn.LSTM(1, 8, 2, batch_first=True, dropout=0.5)
        return train(run, model=model, loss=loss, device="cuda", steps=8, valid=table(9), hooks=hook)

    assert_identical(go("straight"), interrupted(lambda hook: go("stopped", hook), [3]))


@pytest.mark.parametrize(
    ("keywords", "hint"),
    [
        ({}, '"tf32"'),
        ({"precision": "bf16"}, "channels_last=True"),
        ({"precision": "bf16", "channels_last": True}, None),
    ],
)
def test_speed_that_is_left_unused_is_mentioned(keywords, hint):
    log = (train("run", model=pooled(), device="cuda", steps=1, **keywords)[2].path / "log.txt").read_text()
    assert [each for each in ('"tf32"', "channels_last=True") if each in log] == [hint] * bool(hint)


def test_a_run_inside_a_run_leaves_attention_to_the_outer_one(monkeypatch):
    def inner(step):
        train(False, device="cuda", steps=1)
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    seen = []
    for _ in range(2):  # torch would refuse to override a kernel that the first had not given back
        train(False, device="cuda", steps=2, hooks=inner)
    assert seen == [False] * 4 and torch.backends.cuda.cudnn_sdp_enabled()
