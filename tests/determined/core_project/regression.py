"""A loop of its own, with its own process group and DDP, and every part of the Core API."""

import json
import os
import signal
from pathlib import Path

import determined as det
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main(core, info):
    ranks, data = core.distributed, info.user_data
    torch.manual_seed(0)
    inputs = torch.randn(12, 6, 3, dtype=torch.float64)
    targets = inputs.sum(-1, keepdim=True).sin()
    model = torch.nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), info.trial.hparams["lr"], momentum=0.9)
    step = 0
    if info.latest_checkpoint:
        with core.checkpoint.restore_path(info.latest_checkpoint) as path:
            state = torch.load(path / "state.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"] if state["trial_id"] == info.trial.trial_id else 0
    if data.get("baseline") and ranks.rank == 0:
        core.train.report_validation_metrics(0, {"error": 9.0})
        core.train.report_metrics("data", 1000, {"samples": 1000})  # in a unit of its own
    shared = DistributedDataParallel(model)

    for operation in core.searcher.operations():
        while step < operation.length:
            share = (step, slice(ranks.rank, None, ranks.size))
            loss = (shared(inputs[share]) - targets[share]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            losses = ranks.gather(loss.item())
            if step == data.get("fail_at"):
                raise SystemExit(3)
            if step == data.get("signal_at") and ranks.rank == ranks.size - 1:
                os.kill(os.getpid(), signal.SIGTERM)
            error = (model(inputs) - targets).square().mean().item()
            if ranks.rank == 0:
                core.train.report_training_metrics(step, {"loss": sum(losses) / len(losses)})
                operation.report_progress(step)
            if ranks.rank == 0 and step % 3 == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                state |= {"step": step, "trial_id": info.trial.trial_id}
                with core.checkpoint.store_path({"steps_completed": step}) as (path, _):
                    torch.save(state, path / "state.pt")
                core.train.report_validation_metrics(step, {"error": error})
            if step % 3 == 0 and core.preempt.should_preempt():
                return
        if ranks.rank == 0:
            operation.report_completed((model(inputs) - targets).square().mean().item())
    if ranks.rank == 0:
        weights = [x for each in model.parameters() for x in each.flatten().tolist()]
        Path(data["record"]).write_text(json.dumps({"weights": weights}))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with det.core.init(distributed=det.core.DistributedContext.from_torch_distributed()) as core:
        main(core, det.get_cluster_info())
    dist.destroy_process_group()
