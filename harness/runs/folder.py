"""The folder of one trial."""

from __future__ import annotations

import itertools
import os
import secrets
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import UsageError
from harness.runs import locations
from harness.runs.files import read_document, write_document, write_file, writing
from harness.runs.lock import FolderLost, exclusive, lock_folder
from harness.runs.metrics import MetricsLog

if TYPE_CHECKING:
    from harness.config import Config
    from harness.runs.store.run_checkpoints import RunCheckpoints
    from harness.runs.store.store import CheckpointStore

FORMAT = 1
RECORD_FILE = "run.json"

_RECORD_SHAPE = {
    **dict.fromkeys(["id", "state", "project"], str),
    **dict.fromkeys(["created", "updated"], (int, float)),
    "config": {
        "hyperparameters": dict,
        "searcher": {"max_length": dict, "smaller_is_better": bool},
        "checkpoint_storage": {"url": str | None, "save_trial_latest": int, "save_trial_best": int},
    },
    **dict.fromkeys(["store?", "checkpoint?", "best_checkpoint?"], str),
    **dict.fromkeys(["folder?", "metrics?"], dict),
    "batches?": int,
    "starts?": list,
}
_PROVENANCE_SHAPE = {
    "git?": {"commit": str, "branch": str, "dirty": bool},
    "hardware": {"host": str, "cpu": str, "cores": int | None, "memory_bytes": int, "gpus": list},
    "packages": dict,
}


class RunFolder:
    """Where a trial keeps its record, config, metrics, logs and (by default) checkpoints."""

    def __init__(self, path: str | os.PathLike[str], start: str | None = None) -> None:
        """Given a `start` from `create`, it writes only while the folder is that start's."""
        # Absolute, because training moves to the project's folder.
        self.path = Path(os.path.abspath(path))
        self._start = start

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"

    @property
    def log_dir(self) -> Path:
        return self.path / "logs"

    @property
    def tensorboard_dir(self) -> Path:
        return self.path / "tensorboard"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    def exists(self) -> bool:
        return os.path.isfile(self.path / RECORD_FILE)

    def lock(self) -> AbstractContextManager[None]:
        """Keep other commands out. A `running` run that nobody holds is shown as `died`."""
        return lock_folder(self.path)

    def create(self, config: Config, project: Path, seed: int) -> str:
        """Record a run as `running`. One that is there already keeps its results and identity.

        Returns the token of this start.
        """
        from harness.config import dump_yaml
        from harness.runs import ownership
        from harness.runs.storage import check_writable

        project, start = Path(os.path.abspath(project)), secrets.token_hex(4)
        if self.exists():
            record = self.record()
            record |= ownership.claim_checkpoints(self.path, record, config, project)[0]
            if locations.recorded_best(record) is not None:  # Keep a first release's best known.
                record.setdefault("best_checkpoint_metric", record.get("best_metric"))
            if record["store"]:
                check_writable(os.path.dirname(record["store"]))
        else:
            record = {"format": FORMAT, "id": ownership.new_id(config.name), "created": time.time()}
            record["store"] = ownership.new_store(config, project, record["id"])
        with writing(self.path):
            self.log_dir.mkdir(parents=True, exist_ok=True)
            record["folder"] = locations.identity(self.path)
        write_file(self.path / "config.yaml", dump_yaml(config).encode())
        self._write_provenance(project)
        record |= {"name": config.name, "state": "running", "project": str(project), "seed": seed}
        record["starts"] = [*record.get("starts", []), start]
        # The record comes last: it is what makes the folder a run.
        self._write_record(record | {"config": config.model_dump(mode="json")})
        return start

    def start_anew(self) -> str:
        """Shut out the ranks of this start, which may live on. Returns the next one's token."""
        start = secrets.token_hex(4)
        self.update(starts=[*self.record().get("starts", []), start])
        self._start = start
        return start

    def claim_checkpoints(self, config: Config, project: Path) -> list[str]:
        """What `create` does about a run's checkpoints, ahead of it. Returns what to tell the user.

        Raises UsageError if they are not found. A copy of a run gets copies of them.
        """
        from harness.runs.ownership import claim_checkpoints

        record = self.record()
        fields, remark = claim_checkpoints(self.path, record, config, project)
        if (fields["id"], fields["store"]) != (record["id"], record.get("store")):
            write_document(self.path / RECORD_FILE, record := record | fields)
        best = locations.recorded_best(record)
        loss = None if best is None else self.recorded_checkpoints().loss_of(best)
        return list(filter(None, [remark, loss and f"{loss} It was the run's best."]))

    def check_is_own(self) -> None:
        """Raise FolderLost if the folder has been removed, or has gone to another command."""
        if self._start is None:
            return
        record = read_document(self.path / RECORD_FILE, FORMAT) if self.exists() else {}
        if record.get("starts", [])[-1:] != [self._start]:
            raise FolderLost(self.path)

    def record(self) -> dict[str, Any]:
        """Its checkpoints' locations are today's, wherever the folder was when it was written."""
        if not self.exists():
            raise UsageError(f"{self.path} is not a run's folder: it has no {RECORD_FILE}.")
        record = read_document(self.path / RECORD_FILE, FORMAT, _RECORD_SHAPE)
        return record | locations.checkpoints_in(locations.locate_store(self.path, record), record)

    def update(self, **fields: Any) -> None:
        """Change some of the record. The launcher and a rank may both do so at once."""
        self.check_is_own()
        with exclusive(self.path / ".record.lock"):
            self._write_record(self.record() | fields)

    def provenance(self) -> dict[str, Any]:
        """The code, packages and machine that the run started with, or else an `error`."""
        path = self.path / "provenance.json"
        try:
            return read_document(path, FORMAT, _PROVENANCE_SHAPE) if path.exists() else {}
        except UsageError as error:
            return {"error": str(error)}

    def config(self) -> Config:
        from pydantic import ValidationError

        from harness.config import Config

        try:
            return Config.model_validate(self.record()["config"])
        except ValidationError as error:
            key = ".".join(map(str, ("config", *error.errors()[0]["loc"])))
            raise UsageError(f"{self.path / RECORD_FILE} is damaged: {key} is not valid.") from None

    def metrics_log(self, keep_rows: int) -> MetricsLog:
        return MetricsLog(self.metrics_file, self.tensorboard_dir, keep_rows, self.check_is_own)

    def checkpoints(self, config: Config | None = None) -> CheckpointStore:
        """The run's checkpoints, kept as `config` or else the recorded config says."""
        from harness.runs.store.store import CheckpointStore

        self.check_is_own()
        if config is None or self.exists():
            return self.recorded_checkpoints(config)
        retention = _retention(config.model_dump(mode="json"))
        return CheckpointStore(self.path / locations.CHECKPOINTS, **retention)

    def recorded_checkpoints(self, config: Config | None = None) -> RunCheckpoints:
        from harness.runs.store.run_checkpoints import RunCheckpoints

        record = self.record()
        return RunCheckpoints(
            locations.locate_store(self.path, record),
            self.path,
            record,
            is_original=bool(self._start) or locations.is_original(self.path, record),
            update=self.update,
            guard=self.check_is_own,
            **_retention(config.model_dump(mode="json") if config else record["config"]),
        )

    def _write_record(self, record: dict[str, Any]) -> None:
        write_document(self.path / RECORD_FILE, record | {"updated": time.time()})

    def _write_provenance(self, project: Path) -> None:
        """The first start's is `provenance.json`, the second's `provenance-2.json`, and so on."""
        from harness.runs.provenance import git_diff, provenance  # Too slow to import for `ls`.

        suffixes = itertools.chain([""], (f"-{start}" for start in itertools.count(2)))
        suffix = next(s for s in suffixes if not (self.path / f"provenance{s}.json").exists())
        if diff := git_diff(project):
            write_file(self.path / f"git{suffix}.diff", diff)
        document = {"format": FORMAT, "time": time.time(), **provenance(project)}
        write_document(self.path / f"provenance{suffix}.json", document)


def _retention(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "keep_latest": config["checkpoint_storage"]["save_trial_latest"],
        "keep_best": config["checkpoint_storage"]["save_trial_best"],
        "smaller_is_better": config["searcher"]["smaller_is_better"],
    }
