"""Makes the Core API's less usual calls, right and wrong, and records what came of each."""

import json
import tempfile
from pathlib import Path

import determined as det
import numpy as np


def contents(folder):
    files = (each for each in Path(folder).rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_text() for each in sorted(files)}


def folder_of(root, files):
    folder = Path(tempfile.mkdtemp(dir=root))
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def failure(call):
    try:
        call()
    except (RuntimeError, ValueError) as error:
        return type(error).__name__
    return None


def main(core, root):
    ranks, checkpoints = core.distributed, core.checkpoint
    rank, seen = ranks.rank, {}
    seen["place"] = [ranks.get_rank(), ranks.get_size(), ranks.get_num_agents()]
    seen["collectives"] = [ranks.gather(rank), ranks.allgather(rank), ranks.broadcast(rank)]
    seen["local"] = [ranks.gather_local(rank), ranks.allgather_local(rank)]

    metadata = {"steps_completed": 1, "ranks": {str(rank): rank}}
    own = {f"shards/{rank}": f"of {rank}", "same": "on all", "skipped": str(rank)}
    uploaded = checkpoints.upload(
        folder_of(root, own), metadata, shard=True, selector=lambda name: name != "skipped"
    )
    with checkpoints.store_path({"steps_completed": 2}, shard=True) as (path, stored):
        (path / f"rank-{rank}").write_text("first")
    with checkpoints.store_path({"steps_completed": 2}, shard=True) as (path, again):
        (path / f"rank-{rank}").write_text("second")
    for name, storage_id in {"uploaded": uploaded, "stored": stored, "again": again}.items():
        target = ranks.broadcast_local(folder_of(root, {}))
        checkpoints.download(storage_id, target)
        seen[name] = contents(target)
        seen[name]["metadata.json"] = json.loads(seen[name]["metadata.json"])
    target = ranks.broadcast_local(folder_of(root, {}))
    checkpoints.download(uploaded, target, selector=lambda name: name.startswith("shards"))
    seen["selected"] = contents(target)
    with checkpoints.restore_path(again) as path:
        seen["restored"] = (path / f"rank-{rank}").read_text()

    clashing = folder_of(root, {"name": str(rank)})
    steps = {"steps_completed": 3}
    seen["files differ"] = failure(lambda: checkpoints.upload(clashing, steps, shard=True))
    steps = {"steps_completed": 4 + rank}
    empty = folder_of(root, {})
    seen["metadata differ"] = failure(lambda: checkpoints.upload(empty, steps, shard=True))
    seen["not sharded"] = failure(lambda: checkpoints.upload(empty, steps))
    seen["preempted"] = core.preempt.should_preempt()
    if rank == 0:
        core.train.report_metrics("probe", 2, {"size": np.int64(3), "rates": np.ones(2)})
        core.train.report_validation_metrics(2, {"error": np.float32(0.5)})
        core.train.report_validation_metrics(2, {"other": 7})
    if (seen := ranks.gather(seen)) is not None:
        Path(det.get_cluster_info().user_data["record"]).write_text(json.dumps(seen))


if __name__ == "__main__":
    distributed = det.core.DistributedContext.from_torch_distributed()
    with tempfile.TemporaryDirectory() as root, det.core.init(distributed=distributed) as core:
        main(core, root)
