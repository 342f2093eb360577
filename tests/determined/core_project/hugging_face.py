"""Hugging Face's Trainer with DetCallback, on a model and data that need no download."""

import json
import os
import shutil
import signal
from pathlib import Path

import determined as det
import torch
import transformers
from determined.transformers import DetCallback


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
        ).double()

    def forward(self, x, labels):
        return {"loss": (self.layers(x).squeeze(-1) - labels).square().mean()}


class Signal(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


class Remove(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        torch.distributed.barrier()
        if state.is_world_process_zero:
            shutil.rmtree(f"{args.output_dir}/checkpoint-{state.global_step}")
        torch.distributed.barrier()


def main(core, info):
    data = info.user_data
    transformers.set_seed(0)
    samples = [{"x": x, "labels": x.sum().sin()} for x in torch.randn(40, 3, dtype=torch.float64)]
    settings = {"max_steps": 11, "logging_steps": 2, "eval_steps": 4, "save_steps": 8}
    settings |= {"eval_strategy": "steps", "per_device_train_batch_size": 4}
    args = transformers.TrainingArguments(
        output_dir=data["record"] + ".output",
        learning_rate=info.trial.hparams["lr"],
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **settings | data.get("arguments", {}),
    )
    callbacks = [Signal(data.get("signal_at")), DetCallback(core, args, user_data={"a": 1})]
    callbacks = [Remove(), *callbacks] if data.get("remove") else callbacks
    trainer = transformers.Trainer(
        Model(), args, train_dataset=samples, eval_dataset=samples[:8], callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or data.get("resume"))
    if core.distributed.rank == 0:
        weights = [x for each in trainer.model.parameters() for x in each.flatten().tolist()]
        Path(data["record"]).write_text(json.dumps({"weights": weights}))


if __name__ == "__main__":
    with det.core.init(distributed=det.core.DistributedContext.from_torch_distributed()) as core:
        main(core, det.get_cluster_info())
