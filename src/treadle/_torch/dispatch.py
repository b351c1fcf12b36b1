"""Watching the operators that run. Importing this fails on a torch that lacks a name."""

from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.flop_counter import flop_registry as flop_registry
