"""A callback that mirrors a trial's hyperparameters and metrics to MLflow."""

from __future__ import annotations

import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

from harness.errors import UsageError
from harness.runs.files import flatten
from harness.training.callbacks import Callback

try:
    from mlflow import MlflowClient, MlflowException
    from mlflow.entities import Metric, Param
except ImportError:
    raise UsageError(
        "The mlflow callback needs MLflow: pip install 'trial-harness[mlflow]'"
    ) from None


class MLflow(Callback):
    """One MLflow run for each trial. A resumed trial continues its run.

    Args:
        tracking_uri: By default, MLflow's own, which `MLFLOW_TRACKING_URI` sets.
        experiment: The MLflow experiment, made if need be. By default, the experiment's `name`.
        tags: Set on the run.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        self._tracking_uri = tracking_uri
        self._experiment = experiment
        self._tags = {_legal(name): str(value) for name, value in (tags or {}).items()}
        self._client: MlflowClient | None = None
        self._run_id = ""

    def on_training_start(self) -> None:
        if self.context.distributed.get_rank() > 0:
            return
        try:
            client = MlflowClient(self._tracking_uri)
            if self._run_id:
                client.update_run(self._run_id, status="RUNNING")
            else:
                self._run_id = self._create_run(client)
        except MlflowException as error:
            raise UsageError(f"MLflow cannot record this trial: {error.message}") from None
        self._client = client

    def on_metrics(self, kind: str, batches: int, metrics: Mapping[str, Any]) -> None:
        if self._client is None:
            return
        now = int(time.time() * 1000)
        rows = [
            Metric(_legal(f"{kind}/{name}"), float(value), now, batches)
            for name, value in flatten(metrics).items()
            if isinstance(value, Real)
        ]
        with _outlasting_outages():
            self._client.log_batch(self._run_id, metrics=rows)

    def on_trial_shutdown(self) -> None:
        if self._client is not None:
            status = "FINISHED" if sys.exc_info()[1] is None else "FAILED"
            with _outlasting_outages():
                self._client.set_terminated(self._run_id, status)

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._run_id = state_dict["run_id"]

    def _create_run(self, client: MlflowClient) -> str:
        config = self.context.get_experiment_config()
        name = config["name"]
        experiment_id = _experiment_id(client, self._experiment or name)
        if config["searcher"]["name"] != "single":
            name += f" trial {self.context.get_trial_id()}"
        run_id = client.create_run(experiment_id, tags=self._tags, run_name=name).info.run_id
        hyperparameters = flatten(self.context.get_hparams())
        client.log_batch(
            run_id, params=[Param(_legal(k), str(v)) for k, v in hyperparameters.items()]
        )
        return run_id


def _experiment_id(client: MlflowClient, name: str) -> str:
    if found := client.get_experiment_by_name(name):
        return found.experiment_id
    try:
        return client.create_experiment(name)
    except MlflowException:
        if found := client.get_experiment_by_name(name):  # Another trial was quicker.
            return found.experiment_id
        raise


def _legal(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


@contextmanager
def _outlasting_outages() -> Iterator[None]:
    try:
        yield
    except (MlflowException, OSError) as error:
        warnings.warn(f"MLflow missed a record, which metrics.jsonl has: {error}", stacklevel=1)
