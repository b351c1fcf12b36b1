"""A run's history in MLflow."""

import os
import re
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlparse
from urllib.request import url2pathname

from treadle.display.sinks import Reached
from treadle.display.tracker import Batch, Tracker
from treadle.errors import needs_extra
from treadle.runs.files import write_bytes
from treadle.runs.lock import Lock

SQLITE = "sqlite:///"
STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
LONGEST_KEY, LONGEST_SETTING = 200, 5000


class MLflow(Tracker):
    """A sink to MLflow's active run, or else to one in `experiment` from `mlflow.start_run(**keywords)`."""

    NAME = "mlflow"

    def __init__(self, experiment: str | None = None, **keywords: Any) -> None:
        with needs_extra("mlflow"):
            import mlflow

        self._mlflow, self._experiment, self._keywords = mlflow, experiment, keywords

    def prepare(self, outer: Self | None) -> bool:
        # Retries would draw their jitter from Python's global generator, which the training draws from too.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        self._outer, self._uri = outer, self._mlflow.get_tracking_uri()
        self._users = None if outer else self._mlflow.active_run()
        self._own: Any = None
        self._id, self._metric_keys = "", dict[str, str]()
        # MLflow keeps active runs for each thread, and its public way to change them waits for the server.
        self._fluent, self._users_runs = self._mlflow.tracking.fluent, []
        with suppress(AttributeError):
            self._users_runs = self._fluent._active_run_stack.get()
        return _local_store(self._uri) is not None

    def address(self) -> str:
        return str(self._uri)

    def connect(self, known: str | None, name: str | None) -> str:
        mlflow = self._mlflow
        if self._users is None:
            keywords = {"run_id": known} if known else {"run_name": name, "parent_run_id": self._parent()}
            with self._alone_in_store():
                if self._experiment:
                    mlflow.set_experiment(self._experiment)
                self._own = mlflow.start_run(**keywords | self._keywords)
            self._users_runs.append(self._own)
        self._client, self._id = mlflow.MlflowClient(self._uri), (self._users or self._own).info.run_id
        return self._id

    def _parent(self) -> str | None:
        return (self._outer._id or None) if self._outer and self._outer._uri == self._uri else None

    @contextmanager
    def _alone_in_store(self) -> Iterator[None]:
        """MLflow makes a store's tables and experiments without a lock, and tables that are half made stay broken."""
        if (store := _local_store(self._uri)) is None:
            yield
            return
        store.parent.mkdir(parents=True, exist_ok=True)
        with Lock(store.with_name(f".{store.name}.lock")):
            if self._uri.startswith(SQLITE) and not store.exists():
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    draft = Path(folder, "mlflow.db")
                    self._mlflow.MlflowClient(SQLITE + draft.as_posix()).search_experiments(max_results=1)
                    write_bytes(store, draft.read_bytes())
            yield

    def confirmed(self, noted: Reached) -> Reached:
        latest = {metric.key: metric.step for metric in self._client.get_run(self._id).data.to_proto().metrics}
        self._metric_keys |= {key: key for key in latest}
        return latest | {name: latest.get(self._metric_key(name), step) for name, step in noted.items()}

    def _metric_key(self, name: str) -> str:
        """A store of files cannot hold both "a" and "a/b", so the later one gets another name."""
        if name not in self._metric_keys:
            key, taken = _key(name), self._metric_keys.values()
            is_files = not self._uri.startswith(SQLITE) and _local_store(self._uri)
            if is_files and any(key.startswith(f"{other}/") or other.startswith(f"{key}/") for other in taken):
                key = f"{key.replace('/', '.')}_"
            self._metric_keys[name] = key
        return self._metric_keys[name]

    def describe(self, settings: dict[str, Any]) -> None:
        """MLflow lets no parameter change, so a new value of one becomes a tag."""
        entities, data = self._mlflow.entities, self._client.get_run(self._id).data
        params, tags = [], []
        for name, value in settings.items():
            key, text = _key(name), str(value)[:LONGEST_SETTING]
            if key not in data.params:
                params.append(entities.Param(key, text))
            elif text != data.tags.get(f"changed.{key}", data.params[key]):
                tags.append(entities.RunTag(f"changed.{key}", text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def send(self, batch: Batch) -> None:
        numbers, now = [], int(1000 * time.time())
        for step, values in batch:
            for name, value in values.items():
                if isinstance(value, int | float):
                    numbers.append(self._mlflow.entities.Metric(self._metric_key(name), float(value), now, step))
                elif isinstance(value, str):
                    self._client.log_text(self._id, value, f"texts/{_key(name)}/step-{step:09d}.txt")
                else:
                    self._client.log_image(self._id, value, key=_key(name, re.ASCII), step=step, synchronous=True)
        self._client.log_batch(self._id, numbers, synchronous=True)

    def end(self, status: str) -> None:
        if self._own:
            self._deactivate()
            self._mlflow.end_run(STATUSES.get(status, "FAILED"))

    def leave(self) -> None:
        if self._own:
            self._deactivate()
            with suppress(AttributeError):
                self._fluent._last_active_run_id.set(self._id)

    def _deactivate(self) -> None:
        self._users_runs[:] = [each for each in self._users_runs if each is not self._own]


def _local_store(uri: str) -> Path | None:
    if uri.startswith(SQLITE):
        return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0])).resolve()
    if uri.startswith("file:"):
        return Path(url2pathname(urlparse(uri).path)).resolve()
    return None if "://" in uri or uri.startswith("databricks") else Path(uri).resolve()


def _key(name: str, flags: int = 0) -> str:
    """A name that MLflow takes: a plain relative path. One that has to change gets a checksum, to stay distinct."""
    parts = (re.sub(r"[^\w.\- ]|^\.|^$", "_", part, flags=flags) for part in name.split("/"))
    key = "/".join(parts)[:LONGEST_KEY]
    return name if key == name else f"{key}-{zlib.crc32(ascii(name).encode()) % 16**4:04x}"
