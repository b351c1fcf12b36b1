"""`pytest -p simulator.plugin tests/gpu` runs the device tests on two simulated GPUs.

It changes torch for the whole process. Where it cannot be built it does nothing, and the tests are skipped.
"""

import importlib
import os
import shutil
import sys

import torch

BUILT_FOR = "2.13."
HAS_ROOM = not torch.backends.cuda.is_built()  # a CUDA build has filled the slots that the simulator takes

if torch.__version__.startswith(BUILT_FOR) and HAS_ROOM and sys.platform == "linux" and shutil.which("g++"):
    os.environ["TREADLE_TEST_DEVICE"] = "cuda"
    importlib.import_module("simulator.cuda")
    importlib.import_module("simulator.graphs")
