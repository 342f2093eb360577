"""A callback that mirrors a trial's hyperparameters, metrics, images and text to MLflow.

A process of its own does the talking. In the rank, MLflow would make training wait for its server,
or, from a thread, draw from the trial's `random` at any moment.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from importlib.util import find_spec
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness.errors import UsageError
from harness.runs import RunFolder
from harness.runs.files import flatten
from harness.training.callbacks import Tracker

if not find_spec("mlflow"):
    raise UsageError("The mlflow callback needs MLflow: pip install 'trial-harness[mlflow]'")

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__}_sender import serve; serve()"

# Seconds that a trial waits for:
_LOCAL_WORK = 60.0  # MLflow's imports, and a store on this machine, which cannot be down
_FIRST_ANSWER = 2.0  # a server to refuse the trial, before it trains
_NEXT_ANSWER, _ALL_ANSWERS = 5.0, 20.0  # a server to take what is left, after it has trained


@dataclass(frozen=True)
class TrackedRun:
    """The sender's first message. Its second and last is the status with which the run ends."""

    tracking_uri: str | None
    experiment: str
    name: str
    tags: dict[str, str]
    params: dict[str, str]
    run_id: str
    key: str
    """Finds the run again if a checkpoint was made before MLflow had given its id."""
    metrics_file: Path
    earlier_rows: int


class News(Enum):
    """From the sender, each with a text."""

    IMPORTED = auto()
    OPENED = auto()
    """The text is the run's id."""
    REFUSED = auto()
    DOWN = auto()
    FILE_LOST = auto()
    SENT = auto()
    """Some of what was left at the end."""
    DONE = auto()


class MLflow(Tracker):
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
        self._tracking_uri, self._experiment, self._tags = tracking_uri, experiment, tags or {}
        self._run_id = self._key = ""
        self._sender: _SenderProcess | None = None
        self._has_told_of_outage = False

    def on_training_start(self) -> None:
        if self.context.distributed.get_rank() > 0:
            return
        self._key = self._key or uuid.uuid4().hex
        sender = _SenderProcess()
        sender.send(self._tracked_run())
        sender.receive(_LOCAL_WORK)
        news, text = sender.receive(self._patience(_FIRST_ANSWER))
        if news is News.REFUSED:
            sender.close()
            raise UsageError(f"MLflow cannot record this trial: {text}")
        self._sender = sender
        self._note(news, text)

    def on_metrics(self, kind: str, batches: int, metrics: Mapping[str, Any]) -> None:
        while self._sender and self._note(*self._sender.receive(0)):
            pass

    def on_trial_shutdown(self) -> None:
        if not (sender := self._sender):
            return
        sender.send("FINISHED" if sys.exc_info()[1] is None else "FAILED")
        deadline = time.monotonic() + self._patience(_ALL_ANSWERS)
        while news := self._note(*sender.receive(self._patience(_NEXT_ANSWER))):
            if news is News.DONE or time.monotonic() > deadline:
                break
        sender.close()
        self._sender = None
        if news is not News.DONE:
            self._note(News.DOWN, "timed out")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id, "key": self._key}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._run_id, self._key = state_dict["run_id"], state_dict.get("key", "")

    def _tracked_run(self) -> TrackedRun:
        config = self.context.get_experiment_config()
        name = config["name"]
        if config["searcher"]["name"] != "single":
            name += f" trial {self.context.get_trial_id()}"
        file = RunFolder(self.context.get_run_folder()).metrics_file
        return TrackedRun(
            tracking_uri=self._tracking_uri,
            experiment=self._experiment or config["name"],
            name=name,
            tags={key: str(value) for key, value in self._tags.items()},
            params={key: str(value) for key, value in flatten(self.context.get_hparams()).items()},
            run_id=self._run_id,
            key=self._key,
            metrics_file=file,
            earlier_rows=file.read_bytes().count(b"\n"),
        )

    def _patience(self, with_a_server: float) -> float:
        uri = self._tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", "")
        return _LOCAL_WORK if urlsplit(uri).scheme in ("", "file", "sqlite") else with_a_server

    def _note(self, news: News | None, text: str) -> News | None:
        if news is News.OPENED:
            self._run_id = text
        elif news is News.FILE_LOST:
            self.notify(
                f"MLflow cannot store this trial's artifacts: {text}. It still gets the numbers. "
                "Images, text and matrices are in the run's folder."
            )
        elif news in (News.DOWN, News.REFUSED) and not self._has_told_of_outage:
            self._has_told_of_outage = True
            self.notify(
                f"Cannot write to MLflow: {text}. Training does not wait for it. What it misses is "
                "in metrics.jsonl, and is sent if MLflow returns while the trial trains."
            )
        return news


class _SenderProcess:
    """The rank's end of `mlflow_sender`. Neither of its calls fails if that has died."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        # It inherits this mask, and so outlives a signal to the whole job to send the last rows.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with theirs:
                command = [sys.executable, "-c", _START, *sys.path]
                self._process = subprocess.Popen(command, stdin=theirs.fileno())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def send(self, message: object) -> None:
        with suppress(OSError):
            self._connection.send(message)

    def receive(self, seconds: float) -> tuple[News | None, str]:
        with suppress(EOFError, OSError):
            if self._connection.poll(seconds):
                return self._connection.recv()
        return None, ""

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
