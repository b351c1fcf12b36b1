"""The simulator catches what the device tests count on it to catch."""

import pytest
import torch
from gpu.devices import memory_limit, peak_memory, simulated_only

pytestmark = simulated_only


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, lambda x: x.new_tensor([1])])
def test_a_wait_can_be_forbidden(wait):
    torch.cuda.set_sync_debug_mode("error")
    try:
        one = torch.ones(1, device="cuda") * 2
        with pytest.raises(RuntimeError, match="synchroniz"):
            wait(one)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_memory_is_counted_and_runs_out():
    assert peak_memory(lambda: torch.empty(1000, device="cuda")) == 4000
    with memory_limit(3000), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1000, device="cuda")


def test_float64_can_be_taken_away(monkeypatch):
    monkeypatch.setattr(torch.cuda.get_device_properties(), "has_fp64", False)
    with pytest.raises(RuntimeError):
        torch.ones(2, device="cuda").double()
