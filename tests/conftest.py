import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, and the processes they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The trackers' clients and onnxruntime would report to their makers.
os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true", ORT_DISABLE_TELEMETRY="1"
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_graphs_left():
    """A test may count graphs, or compile them with faults."""
    yield
    left = getattr(sys.modules.get("treadle.engine.compile.graph"), "LEFT", {})
    while left:
        left.popitem()[1].clear()


@pytest.fixture(scope="session")
def shared():
    """Reference data kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir() and not os.environ.get("CI"):
        pytest.skip(f"{folder} is absent")
    return folder
