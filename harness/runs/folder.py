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
from harness.formatting import slug
from harness.runs.files import read_document, write_document, write_file, writing
from harness.runs.lock import exclusive, lock_folder
from harness.runs.metrics import MetricsLog

if TYPE_CHECKING:
    from harness.config import Config
    from harness.runs.store.store import CheckpointStore

FORMAT = 1
RECORD_FILE = "run.json"


class RunFolder:
    """Where a trial keeps its record, config, metrics, logs and (by default) checkpoints."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, because training moves to the project's folder.
        self.path = Path(os.path.abspath(path))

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
        return (self.path / RECORD_FILE).is_file()

    def lock(self) -> AbstractContextManager[None]:
        """Keep other commands out. A `running` run that nobody holds is shown as `died`."""
        return lock_folder(self.path)

    def create(self, config: Config, project: Path, seed: int) -> None:
        """Record a run as `running`. One that is there already keeps its results and identity."""
        from harness.config import dump_yaml

        project = Path(os.path.abspath(project))
        record = self.record() if self.exists() else _new_record(config.name)
        record |= {"name": config.name, "state": "running", "project": str(project), "seed": seed}
        if config.checkpoint_storage.url:
            from harness.runs.storage import check_writable

            check_writable(_storage_url(config.checkpoint_storage.url, project))
        self._refuse_to_abandon_checkpoints(record, config.checkpoint_storage.url)
        with writing(self.path):
            self.log_dir.mkdir(parents=True, exist_ok=True)
        write_file(self.path / "config.yaml", dump_yaml(config).encode())
        self._write_provenance(project)
        # The record comes last: it is what makes the folder a run.
        self._write_record(record | {"config": config.model_dump(mode="json")})

    def record(self) -> dict[str, Any]:
        if not self.exists():
            raise UsageError(f"{self.path} is not a run's folder: it has no {RECORD_FILE}.")
        return read_document(self.path / RECORD_FILE, FORMAT)

    def update(self, **fields: Any) -> None:
        """Change some of the record. The launcher and a rank may both do so at once."""
        with exclusive(self.path / ".record.lock"):
            self._write_record(self.record() | fields)

    def provenance(self) -> dict[str, Any]:
        """The code, packages and machine that the run started with."""
        path = self.path / "provenance.json"
        return read_document(path, FORMAT) if path.exists() else {}

    def config(self) -> Config:
        from harness.config import Config

        return Config.model_validate(self.record()["config"])

    def metrics_log(self, keep_rows: int) -> MetricsLog:
        return MetricsLog(self.metrics_file, self.tensorboard_dir, keep_rows)

    def checkpoints(self, config: Config | None = None) -> CheckpointStore:
        """The run's checkpoints, as `config` or else the recorded config places and keeps them."""
        from harness.runs.store.store import CheckpointStore

        settings = config.model_dump(mode="json") if config else self.record()["config"]
        storage = settings["checkpoint_storage"]
        if self.exists():
            self._refuse_to_abandon_checkpoints(self.record(), storage["url"])
        return CheckpointStore(
            self._checkpoint_root(storage["url"]),
            keep_latest=storage["save_trial_latest"],
            keep_best=storage["save_trial_best"],
            smaller_is_better=settings["searcher"]["smaller_is_better"],
        )

    def _checkpoint_root(self, url: str | None) -> str:
        if not url:
            return str(self.path / "checkpoints")
        record = self.record()
        return f"{_storage_url(url, Path(record['project']))}/{record['id']}"

    def _refuse_to_abandon_checkpoints(self, record: dict[str, Any], url: str | None) -> None:
        """Finding no checkpoint in a new place, a resumed run would silently start over."""
        if not record.get("checkpoint") or url == record["config"]["checkpoint_storage"]["url"]:
            return
        from harness.runs.storage import Storage

        old = self._checkpoint_root(record["config"]["checkpoint_storage"]["url"])
        new = self._checkpoint_root(url)
        if not Storage(new).names():
            raise UsageError(
                f"checkpoint_storage has changed, but this run's checkpoints are in {old}. "
                f"Change it back, or copy them to {new}."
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


def _new_record(name: str) -> dict[str, Any]:
    return {"format": FORMAT, "id": f"{slug(name)}-{secrets.token_hex(6)}", "created": time.time()}


def _storage_url(url: str, project: Path) -> str:
    return url.rstrip("/") if "://" in url else str(project / os.path.expanduser(url))
