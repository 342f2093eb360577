"""Trials that use the rest of Determined's interface, and put what they find in their record."""

import os
from pathlib import Path

import determined as det
import determined.pytorch as det_torch
import torch
from determined.experimental import client
from determined.horovod import hvd
from determined.tensorboard.metric_writers.pytorch import TorchWriter
from model_def import Classifier, Recorder, network, points
from torch.nn import functional
from torch.utils import data


class Finding(Classifier):
    def __init__(self, context):
        self.found = {}
        super().__init__(context)

    def build_callbacks(self):
        recorder = Recorder(self.context)
        recorder.record["found"] = self.found
        return {"recorder": recorder}


class Asks(Finding):
    def __init__(self, context):
        super().__init__(context)
        ranks, info = context.distributed, det.get_cluster_info()
        self.found |= {
            "local": [ranks.gather_local(ranks.rank), ranks.broadcast_local(ranks.rank + 5)],
            "hvd": [hvd.size(), hvd.allreduce(torch.tensor(float(hvd.rank()))).item()],
            "info": [info.trial.hparams, info.slot_ids, info.latest_checkpoint, info.task_type],
            "records_per_epoch": context.get_experiment_config()["records_per_epoch"],
            "variable": os.environ["SECOND"],
        }
        context.experimental.disable_auto_to_device()
        context.set_profiler()
        self.data = context.get_data_config()
        self.data["shape"] = 2, 3
        self.writer = TorchWriter().writer

    def build_training_data_loader(self):
        def collate(samples):
            return [column.numpy() for column in data.default_collate(samples)]

        size = self.context.get_per_slot_batch_size()
        batches = [list(range(start, start + size)) for start in range(0, 40, size)]
        return det_torch.DataLoader(points(40, 1), batch_sampler=batches, collate_fn=collate)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.found["batch"] = [type(batch[0]).__name__, len(batch[0]), self.context._epoch_len]
        self.data["later"] = True
        self.found["data"] = repr([self.context.get_data_config()[k] for k in ("shape", "later")])
        self.writer.add_scalar("own", 1.0, batch_idx)
        return super().train_batch(batch_idx, epoch_idx, self.context.to_device(batch))


class Hooks(det_torch.PyTorchCallback):
    def __init__(self, found):
        self.found, self.epochs = found, 0

    def on_training_epoch_start(self):
        self.epochs += 1

    def on_validation_epoch_end(self, outputs):
        self.found["outputs"] = [each["accuracy"].item() for each in outputs]

    def on_validation_end(self, metrics):
        metrics["error"] = 1 - metrics["accuracy"]

    def on_checkpoint_save_start(self, checkpoint):
        checkpoint["norm"] = checkpoint["models_state_dict"][0]["0.bias"].norm().item()

    def on_checkpoint_load_start(self, checkpoint):
        stored = checkpoint["models_state_dict"][0]["0.bias"].norm().item()
        self.found["norms"] = [checkpoint["norm"], stored]

    def on_checkpoint_end(self, checkpoint_dir):
        Path(checkpoint_dir, "note.txt").write_text("mine")

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict):
        self.epochs = self.found["epochs"] = state_dict["epochs"]


class Hooked(Finding):
    def build_callbacks(self):
        return super().build_callbacks() | {"hooks": Hooks(self.found)}


class Amp(Finding):
    def __init__(self, context):
        self.context, self.found = context, {"norms": []}
        if context.get_hparam("amp"):
            context.experimental.use_amp()
        self.model = context.wrap_model(network(3, 4, 2).float())
        self.model[0].register_forward_hook(
            lambda *args: self.found.update(inside=str(args[2].dtype))
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=2.0)
        context.wrap_optimizer(self.optimizer)

    def train_batch(self, batch, epoch_idx, batch_idx):
        scores = self.model(batch[0].float())
        self.found["outside"] = str(scores.dtype)
        loss = functional.cross_entropy(scores, batch[1]) / 32  # so that no step overflows
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer, clip_grads=self.clip)
        return loss

    def clip(self, parameters):
        self.found["norms"].append(torch.cat([p.grad.flatten() for p in parameters]).norm().item())
        det_torch.ClipGradsL2Norm(0.02)(parameters)

    def evaluate_batch(self, batch):
        return super().evaluate_batch([batch[0].float(), batch[1]])


class Apex(Classifier):
    def __init__(self, context):
        super().__init__(context)
        context.configure_apex_amp(self.model, self.optimizer, enabled=False)
        context.configure_apex_amp(self.model, self.optimizer)


class NeedsMaster(Classifier):
    def __init__(self, context):
        client.get_checkpoint("a-uuid")


class TwoEvaluations(Classifier):
    def evaluate_full_dataset(self, data_loader):
        return {}
