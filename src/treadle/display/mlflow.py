"""A run's history in MLflow."""

import re
import time
import zlib
from typing import Any

from treadle.display.sinks import Reached, Tracker, Value
from treadle.errors import needs_extra

STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
LONGEST_KEY, LONGEST_SETTING = 200, 5000


class MLflow(Tracker):
    """A sink to MLflow's active run, or else to one in `experiment` from `mlflow.start_run(**keywords)`."""

    NAME = "mlflow"

    def __init__(self, experiment: str | None = None, **keywords: Any) -> None:
        with needs_extra("mlflow"):
            import mlflow

        self._mlflow, self._experiment, self._keywords = mlflow, experiment, keywords

    def connect(self, known: str | None, name: str | None) -> str:
        mlflow = self._mlflow
        remote = mlflow.active_run()
        self._is_own = remote is None
        if remote is None:
            if self._experiment:
                mlflow.set_experiment(self._experiment)
            remote = mlflow.start_run(**({"run_id": known} if known else {"run_name": name}) | self._keywords)
        self._client, self._id = mlflow.MlflowClient(), remote.info.run_id
        return self._id

    def confirmed(self, noted: Reached) -> Reached:
        latest = {metric.key: metric.step for metric in self._client.get_run(self._id).data.to_proto().metrics}
        return latest | {name: latest.get(_key(name), step) for name, step in noted.items()}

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

    def send(self, step: int, values: dict[str, Value]) -> None:
        numbers, now = [], int(1000 * time.time())
        for name, value in values.items():
            if isinstance(value, int | float):
                numbers.append(self._mlflow.entities.Metric(_key(name), float(value), now, step))
            elif isinstance(value, str):
                self._client.log_text(self._id, value, f"texts/{_key(name)}/step-{step:09d}.txt")
            else:
                self._client.log_image(self._id, value, key=_key(name, re.ASCII), step=step, synchronous=True)
        self._client.log_batch(self._id, numbers, synchronous=True)

    def end(self, status: str) -> None:
        if self._is_own:
            self._mlflow.end_run(STATUSES.get(status, "FAILED"))


def _key(name: str, flags: int = 0) -> str:
    """A name that MLflow takes: a plain relative path. One that has to change gets a checksum, to stay distinct."""
    parts = (re.sub(r"[^\w.\- ]|^\.|^$", "_", part, flags=flags) for part in name.split("/"))
    key = "/".join(parts)[:LONGEST_KEY]
    return name if key == name else f"{key}-{zlib.crc32(ascii(name).encode()) % 16**4:04x}"
