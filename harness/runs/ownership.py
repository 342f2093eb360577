"""Before a run resumes: finds its checkpoints, and gives a copy of a run a store of its own.

A folder that was moved keeps its checkpoints. A copy gets only those that the original had when it
was copied, and the original's are only read. If `checkpoint_storage` is the same but now means
another place, the run goes on where its checkpoints are, and says so.
"""

from __future__ import annotations

import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import UsageError
from harness.formatting import slug
from harness.runs.locations import (
    CHECKPOINTS,
    Record,
    checkpoints_in,
    identity,
    is_original,
    possible_stores,
)
from harness.runs.paths import exists, expand, within
from harness.runs.storage import check_writable

if TYPE_CHECKING:
    from harness.config import Config


def new_id(name: str) -> str:
    return f"{slug(name)}-{secrets.token_hex(6)}"


def storage_root(config: Config, project: Path) -> str | None:
    """`checkpoint_storage` in full. The first release made folders with names such as `$HOME`."""
    if not (url := config.checkpoint_storage.url):
        return None
    try:
        return within(project, expand(url, config.environment.by_name))
    except UsageError:
        if exists(literal := within(project, os.path.expanduser(url))):
            return literal
        raise


def new_store(config: Config, project: Path, run_id: str) -> str | None:
    """The store of a new run or a copy. None means the run's own folder."""
    if root := storage_root(config, project):
        check_writable(root)
    return root and f"{root}/{run_id}"


def claim_checkpoints(
    folder: Path, record: Record, config: Config, project: Path
) -> tuple[Record, str | None]:
    """What to change in the record, and what to tell the user. Nothing is ever removed."""
    from harness.runs.store.run_checkpoints import RunCheckpoints  # It imports torch.

    root, inside = storage_root(config, project), str(folder / CHECKPOINTS)
    wanted = f"{root}/{record['id']}" if root else inside
    candidates = dict.fromkeys([wanted, *possible_stores(folder, record)])
    original = is_original(folder, record)
    stores = [RunCheckpoints(each, folder, record, is_original=original) for each in candidates]
    # It looks no further than it must: a store that the run has left may be out of reach.
    found = next((each for each in stores if each.recorded in each.committed()), None)
    found = found or next(filter(RunCheckpoints.committed, stores), stores[0])
    if found.recorded is not None and not found.committed():
        raise found.all_missing(stores)

    run_id, store, remark = record["id"], found.location, None
    if found.is_shared:
        # This raises if none is whole, while the run still looks where one would be restored.
        latest = found.latest(lambda damage: None)
        source = os.path.realpath(inside) if store == inside else store
        run_id = new_id(config.name)
        store = new_store(config, project, run_id) or inside
        found.copy_to(store)
        if latest:
            remark = (
                f"{folder} is a copy, or came from another file system, so it now has checkpoints "
                f"of its own in {store}. Those in {source} are left to the original."
            )
    elif store != wanted:
        if config.checkpoint_storage.url != record["config"]["checkpoint_storage"]["url"]:
            new_store(config, project, run_id)
            raise UsageError(
                f"checkpoint_storage has changed, but this run's checkpoints are in {store}. "
                f"Change it back, or copy them to {wanted}."
            )
        remark = f"The checkpoints of {folder} are in {store}, not in {wanted}. They stay there."
    fields = {"id": run_id, "store": None if store == inside else store, "folder": identity(folder)}
    return fields | checkpoints_in(store, record), remark
