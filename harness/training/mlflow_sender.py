"""The process that follows a trial's `metrics.jsonl`, and sends its rows to MLflow.

The file is the queue: an outage costs no memory, and a resumed trial sends what was left.
"""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any, BinaryIO

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag

from harness.formatting import brief
from harness.runs.files import flatten, from_strict_json, reason
from harness.runs.media import MEDIA_FOLDER, Media, tables
from harness.runs.metrics import parse_row
from harness.training.mlflow import News, TrackedRun

_KEY_TAG, _ROWS_TAG = "harness.key", "harness.rows_sent"
_METRICS_PER_BATCH, _LONGEST_NAME = 500, 250
_POLL_INTERVAL, _LONGEST_BACK_OFF = 0.5, 15.0

_Tell = Callable[[News, str], None]


class _Mirror:
    """A run in MLflow, and the rows that it has yet to get. A call that fails may be made again."""

    def __init__(self, run: TrackedRun, file: BinaryIO, tell: _Tell) -> None:
        self._run, self._file, self._tell = run, file, tell
        self._batch: list[Metric] = []
        self._with_files: dict[str, Any] | None = None
        """The batch's last row, if it has an image, a text or matrices."""
        self._rows_read = 0
        self.run_id = ""
        self._has_lost_a_file = False

    def open(self) -> None:
        self._client = client = MlflowClient(self._run.tracking_uri)
        found = client.get_run(self._run.run_id) if self._run.run_id else self._find_or_create()
        if not found.data.params:
            params = [Param(_legal(name), value) for name, value in self._run.params.items()]
            client.log_batch(found.info.run_id, params=params)
        client.update_run(found.info.run_id, status="RUNNING")
        # Rows after the checkpoint are trained again. A run without the tag has all before it.
        earlier = self._run.earlier_rows
        self._rows_read = min(int(found.data.tags.get(_ROWS_TAG, earlier)), earlier)
        for _ in range(self._rows_read):
            self._file.readline()
        self.run_id = found.info.run_id

    def send_some(self) -> bool:
        """Returns whether there was anything to send."""
        while not self._is_full() and (line := self._next_line()):
            self._rows_read += 1
            with suppress(ValueError, KeyError, TypeError):  # A line may have been damaged.
                self._add(line)
        if not (self._batch or self._with_files):
            return False
        failure = ""
        try:
            if self._with_files:
                self._store_files(self._with_files)
        except Exception as error:  # Artifacts have a store of their own, which may never work.
            failure = _explained(error)[1]
        tags = [RunTag(_ROWS_TAG, str(self._rows_read))]
        self._client.log_batch(self.run_id, metrics=self._batch, tags=tags)
        self._batch, self._with_files = [], None
        if failure and not self._has_lost_a_file:  # It was no outage, or the batch had failed too.
            self._has_lost_a_file = True
            self._tell(News.FILE_LOST, failure)
        return True

    def close(self, status: str) -> None:
        self._client.set_terminated(self.run_id, status)

    def _is_full(self) -> bool:
        return len(self._batch) >= _METRICS_PER_BATCH or self._with_files is not None

    def _add(self, line: bytes) -> None:
        if row := parse_row(line.decode("utf-8-sig")):
            self._batch += _metrics(row)
            if Media.of_row(row) or tables(row["metrics"]):
                self._with_files = row

    def _store_files(self, row: dict[str, Any]) -> None:
        if media := Media.of_row(row):
            path = media.path(self._run.metrics_file.parent)
            self._client.log_artifact(self.run_id, str(path), MEDIA_FOLDER)
        for name, cells in tables(row["metrics"]).items():
            file = Media("text", f"{row['kind']}/{name}", row["batches"]).file_name
            text = "".join(",".join(map(str, each)) + "\n" for each in cells)
            self._client.log_text(self.run_id, text, f"matrices/{file.removesuffix('txt')}csv")

    def _next_line(self) -> bytes:
        if (line := self._file.readline()).endswith(b"\n"):
            return line
        self._file.seek(-len(line), os.SEEK_CUR)  # It is still being written.
        return b""

    def _find_or_create(self) -> Run:
        run, experiment_id = self._run, _experiment_id(self._client, self._run.experiment)
        if found := self._client.search_runs([experiment_id], f"tags.`{_KEY_TAG}` = '{run.key}'"):
            return found[0]
        tags = {_legal(name): value for name, value in run.tags.items()}
        tags |= {_KEY_TAG: run.key, _ROWS_TAG: "0"}
        return self._client.create_run(experiment_id, tags=tags, run_name=run.name)


def serve() -> None:
    """The main function. Its stdin is a connection to the rank."""
    # The retries are ours, so that an outage is known at once.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # Stdout may be closed.
    rank, ending = Connection(0), Future[str]()
    run: TrackedRun = rank.recv()
    threading.Thread(target=_listen, args=[rank, ending], daemon=True).start()

    def tell(news: News, text: str) -> None:
        rank.send((news, text))

    with suppress(ConnectionError), run.metrics_file.open("rb") as file:
        tell(News.IMPORTED, "")
        _follow(_Mirror(run, file, tell), ending, tell)
    os._exit(0)


def _listen(rank: Connection, ending: Future[str]) -> None:
    with suppress(EOFError, OSError):
        while True:
            ending.set_result(rank.recv())
    os._exit(0)  # The rank is gone, and its restart may send the same rows.


def _follow(mirror: _Mirror, ending: Future[str], tell: _Tell) -> None:
    """Until all is sent, or a try fails that began after the trial had ended."""
    pause, has_failed = _POLL_INTERVAL, False
    while True:
        is_last_try = ending.done()
        try:
            if not mirror.run_id:
                mirror.open()
                tell(News.OPENED, mirror.run_id)
            while mirror.send_some():
                if ending.done():
                    tell(News.SENT, "")
            if is_last_try:
                mirror.close(ending.result())
                tell(News.DONE, "")
                return
            pause = _POLL_INTERVAL
        except Exception as error:
            if not has_failed:
                tell(*_explained(error))
            if is_last_try:
                return
            pause, has_failed = min(2 * pause, _LONGEST_BACK_OFF), True
        wait([ending], pause)


def _explained(error: BaseException) -> tuple[News, str]:
    if isinstance(error, MlflowException) and error.get_http_status_code() in (400, 401, 403, 404):
        return News.REFUSED, brief(error.message, 1000)
    # The first cause is short, and the same for all of a search's trials.
    while cause := error.__cause__ or error.__context__:
        error = cause
    return News.DOWN, brief(reason(error), 200)


def _metrics(row: dict[str, Any]) -> list[Metric]:
    milliseconds = int(row["time"] * 1000)
    return [
        Metric(_legal(f"{row['kind']}/{name}"), float(value), milliseconds, row["batches"])
        for name, value in flatten(from_strict_json(row["metrics"])).items()
        if isinstance(value, Real)
    ]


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
    """MLflow refuses a whole batch for one name that is long, or is no plain relative path."""
    parts = re.sub(r"[^\w./ -]|^\.\.", "_", name).split("/")
    path = "/".join("_" if part in ("", ".", "..") else part for part in parts)
    return path if len(path) <= _LONGEST_NAME else path[: _LONGEST_NAME - 1] + "_"
