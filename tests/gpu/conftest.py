"""These tests need a GPU, real or simulated. With TREADLE_TEST_DEVICE=cuda, as in `make gpu`, its lack is a failure."""

import os

import pytest
import torch

# On a GPU, Transformers would download kernels and run them.
os.environ["USE_HUB_KERNELS"] = "0"


@pytest.fixture(autouse=True, scope="session")
def needs_a_gpu():
    if not torch.cuda.is_available():
        end = pytest.fail if os.environ.get("TREADLE_TEST_DEVICE") == "cuda" else pytest.skip
        end(f"needs a CUDA device, and torch {torch.__version__} finds none")
