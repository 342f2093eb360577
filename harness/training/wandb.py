"""A callback that mirrors a trial's hyperparameters, metrics, images and text to Weights & Biases.

Unlike MLflow, wandb has a process of its own that talks to the server, so rank 0 calls it directly.
"""

from __future__ import annotations

import html
import os
import re
import sys
import uuid
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness import randomness
from harness.errors import UsageError
from harness.formatting import brief
from harness.runs import RunFolder
from harness.runs.media import Media, tables
from harness.runs.metrics import parse_row, scalars
from harness.training.callbacks import Tracker

if not find_spec("wandb"):
    raise UsageError("The wandb callback needs wandb: pip install 'trial-harness[wandb]'")

_OWN_ARGUMENTS = "id", "resume", "resume_from", "fork_from", "reinit"
_NOT_IN_A_FILE_NAME = re.compile(r"[^\w./ -]|\.(?=\.)")


class WeightsAndBiases(Tracker):
    """One W&B run for each trial. A resumed trial continues its run.

    The arguments are those of `wandb.init`. By default `project` is the experiment's `name`, and
    `dir` is the run's folder. `config` is added to the hyperparameters.
    """

    def __init__(self, **arguments: Any) -> None:
        if taken := [name for name in _OWN_ARGUMENTS if name in arguments]:
            raise UsageError(
                f"The wandb callback chooses its run itself, and continues it after a resume. "
                f"Remove `{taken[0]}` from its `args`."
            )
        self._arguments, self._run_id = arguments, ""
        self._run: Any = None
        self._bytes_read = 0
        self._has_told = False

    def on_training_start(self) -> None:
        if self.context.distributed.get_rank() > 0:
            return
        # A new run also gets the rows so far, as when the callback is added at a resume.
        self._bytes_read = self._folder.metrics_file.stat().st_size if self._run_id else 0
        with randomness.preserved():
            self._open()

    def on_metrics(self, kind: str, batches: int, metrics: Mapping[str, Any]) -> None:
        self._send()

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        self._send()  # A resumed trial begins after these rows.

    def on_trial_shutdown(self) -> None:
        if self._run:
            self._send()
            run, self._run = self._run, None
            run.finish(exit_code=int(self._has_failed()))

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._run_id = state_dict["run_id"]

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self.context.get_run_folder())

    @staticmethod
    def _has_failed() -> bool:
        error = sys.exc_info()[1]
        return bool(error.code if isinstance(error, SystemExit) else error)

    def _open(self) -> None:
        import wandb

        is_resumed = bool(self._run_id)
        self._run_id = self._run_id or uuid.uuid4().hex[:16]
        try:
            self._run = wandb.init(
                id=self._run_id,
                resume="allow" if is_resumed else None,
                # A run that the trial has opened itself stays `wandb.run`, and is left alone.
                reinit="create_new" if wandb.run else None,
                **self._settings(),
            )
        except (wandb.Error, TypeError, ValueError) as error:
            raise UsageError(
                f"Weights & Biases cannot record this trial: {brief(error, 500)}\nThe callback's "
                "`args` go to `wandb.init`. With `mode: offline` it needs no login and no network."
            ) from None
        # W&B's own step must rise with each row, and a validation shares its batch with training.
        self._run.define_metric("batches", hidden=True)
        self._run.define_metric("*", step_metric="batches")

    def _settings(self) -> dict[str, Any]:
        context, config = self.context, self.context.get_experiment_config()
        defaults = {
            "project": re.sub(r"[/\\#?%:]", "-", config["name"])[:128],
            "name": config["name"],
            "dir": str(self._folder.path),
        }
        settings = {
            name: value for name, value in defaults.items() if not _is_in_environment(name)
        } | self._arguments
        if config["searcher"]["name"] != "single":
            name = settings.get("name", config["name"])
            settings["name"] = f"{name} trial {context.get_trial_id()}"
        return settings | {"config": {**context.get_hparams(), **settings.get("config", {})}}

    def _send(self) -> None:
        if not self._run:
            return
        for row in self._new_rows():
            try:
                for values in filter(None, _values(row, self._folder.path)):
                    self._run.log(values | {"batches": row["batches"], "epoch": row.get("epoch")})
            except Exception as error:  # Whatever becomes of a tracker, the trial trains on.
                if not self._has_told:
                    self._has_told = True
                    self.notify(
                        f"Cannot write to Weights & Biases: {brief(error, 200)}. Training goes on, "
                        "and what it misses is in the run's folder."
                    )

    def _new_rows(self) -> Iterator[dict[str, Any]]:
        with self._folder.metrics_file.open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                self._bytes_read += len(line)
                if row := parse_row(line.decode("utf-8-sig", "replace")):
                    yield row


def _is_in_environment(argument: str) -> bool:
    """As `WANDB_PROJECT`, which an argument of `wandb.init` would override."""
    return bool(os.environ.get(f"WANDB_{argument.upper()}"))


def _values(row: Mapping[str, Any], run: Path) -> Iterator[dict[str, Any]]:
    """Numbers come first and by themselves, since a table needs files that may fail."""
    import wandb

    if media := Media.of_row(row):
        if media.type == "image":
            yield {_key(media.name): wandb.Image(str(media.path(run)))}
        else:
            text = html.escape(media.path(run).read_text(encoding="utf-8"))
            yield {_key(media.name): wandb.Html(f"<pre>{text}</pre>")}
        return
    kind, metrics = row["kind"], row["metrics"]
    yield {f"{kind}/{name}": each for name, each in scalars(metrics).items()}
    for name, rows in tables(metrics).items():
        columns: list[str | int] = [str(column) for column in range(len(rows[0]))]
        yield {_key(f"{kind}/{name}"): wandb.Table(columns=columns, data=rows)}


def _key(name: str) -> str:
    """wandb makes the path of a file from it."""
    return _NOT_IN_A_FILE_NAME.sub("_", name)
