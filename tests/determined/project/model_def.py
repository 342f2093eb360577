"""Small trials that run unchanged under Determined and under the harness.

They keep clear of the deliberate differences: data divides into whole batches, its order is fixed
or drawn by Determined's own sampler, and nothing else is random once the weights are made.
"""

import json
from pathlib import Path

import numpy as np
import torch
from determined import pytorch
from determined.pytorch import DataLoader, LRScheduler, PyTorchTrial, samplers
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils import data


def points(count, seed):
    inputs = torch.from_numpy(np.random.RandomState(seed).randn(count, 3))
    return data.TensorDataset(inputs, (inputs[:, 0] * inputs[:, 1] > 0).long())


def network(*sizes, seed=0):
    layers = [nn.Linear(sizes[0], sizes[1]), nn.Tanh(), nn.Linear(sizes[1], sizes[2])]
    model, generator = nn.Sequential(*layers).double(), np.random.RandomState(seed)
    for parameter in model.parameters():
        parameter.data.copy_(torch.from_numpy(generator.randn(*parameter.shape)))
    return model


def numbers(metrics):
    # Determined adds these two to what it reports.
    return {k: float(v) for k, v in metrics.items() if k not in ("batches", "epochs")}


class Recorder(pytorch.PyTorchCallback):
    """Writes what there is to compare to the file that `data.record` names."""

    def __init__(self, context):
        self.context = context
        self.record = {"events": [], "training": [], "validation": []}

    def note(self, *event):
        self.record["events"].append(" ".join(map(str, event)))

    def on_trial_startup(self, first_batch_idx, checkpoint_uuid):
        self.note("startup", first_batch_idx)

    def on_training_start(self):
        self.note("start")

    def on_training_epoch_start(self, epoch_idx):
        self.note("epoch starts", epoch_idx, self.context.current_train_batch())

    def on_training_epoch_end(self, epoch_idx):
        self.note("epoch ends", epoch_idx, self.context.is_epoch_end())

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        self.note("workload", len(batch_metrics))
        self.record["training"].append(numbers(avg_metrics))

    def on_validation_start(self):
        self.note("validation starts")

    def on_validation_end(self, metrics):
        self.note("validation ends", self.context.models[0].training, torch.is_grad_enabled())
        self.record["validation"].append(numbers(metrics))

    def on_checkpoint_upload_end(self, uuid):
        self.note("checkpoint")

    def on_trial_shutdown(self):
        path = self.context.get_data_config().get("record")
        if path and self.context.distributed.get_rank() == 0:
            weights = [nn.utils.parameters_to_vector(m.parameters()) for m in self.context.models]
            Path(path).write_text(
                json.dumps(self.record | {"weights": torch.cat(weights).tolist()})
            )


class Classifier(PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(network(3, 4, 2))
        self.optimizer = self.wrapped_optimizer()

    def wrapped_optimizer(self):
        rate = self.context.get_hparam("learning_rate")
        return self.context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), lr=rate))

    def build_callbacks(self):
        return {"recorder": Recorder(self.context)}

    def build_training_data_loader(self):
        dataset = points(40, seed=1)
        order = samplers.ReproducibleShuffleSampler(data.SequentialSampler(dataset), seed=7)
        return DataLoader(dataset, self.context.get_per_slot_batch_size(), sampler=order)

    def build_validation_data_loader(self):
        return DataLoader(points(16, seed=2), batch_size=self.context.get_per_slot_batch_size())

    def train_batch(self, batch_idx, epoch_idx, batch):  # Determined passes them by keyword.
        was_training = self.model.training
        loss = functional.cross_entropy(self.model(batch[0]), batch[1])
        self.context.backward(loss)
        self.step()
        if batch_idx == 1:
            self.model.eval()  # until the next workload
        position = {"batch": batch_idx, "epoch": epoch_idx, "first": self.context.is_epoch_start()}
        return {"loss": loss, "was_training": was_training, **position}

    def step(self):
        self.context.step_optimizer(self.optimizer)

    def evaluate_batch(self, batch):
        scores = self.model(batch[0])
        accuracy = (scores.argmax(1) == batch[1]).double().mean()
        return {"validation_loss": functional.cross_entropy(scores, batch[1]), "accuracy": accuracy}


class Clipped(Classifier):
    def wrapped_optimizer(self):
        optimizer = self.context.wrap_optimizer(
            torch.optim.SGD(self.model.parameters(), lr=0.2, momentum=0.9),
            backward_passes_per_step=1,
            average_aggregated_gradients=self.context.get_hparam("average"),
        )
        modes = LRScheduler.StepMode
        for mode in (
            modes.STEP_EVERY_EPOCH,
            modes.STEP_EVERY_BATCH,
            modes.STEP_EVERY_OPTIMIZER_STEP,
        ):
            self.context.wrap_lr_scheduler(lr_scheduler.ExponentialLR(optimizer, 0.95), mode)
        return optimizer

    def step(self):
        self.context.step_optimizer(
            self.optimizer, clip_grads=lambda params: nn.utils.clip_grad_norm_(params, 0.6)
        )


class Fastai(Classifier):
    def wrapped_optimizer(self):
        from fastai import optimizer as fastai

        cbs = [fastai.weight_decay, fastai.average_grad, fastai.momentum_step]
        optimizer = fastai.Optimizer(self.model.parameters(), cbs, lr=0.05, wd=0.1, mom=0.9)
        return self.context.wrap_optimizer(optimizer)


class OwnSharding(Classifier):
    def build_training_data_loader(self):
        context, dataset = self.context, points(40, seed=1)
        context.experimental.disable_dataset_reproducibility_checks()
        order = samplers.ReproducibleShuffleSampler(data.SequentialSampler(dataset), seed=7)
        order = samplers.RepeatSampler(order)
        order = samplers.DistributedSampler(
            order, num_workers=context.distributed.size, rank=context.distributed.rank
        )
        batches = data.BatchSampler(order, context.get_per_slot_batch_size(), drop_last=False)
        batches = samplers.SkipBatchSampler(batches, context.get_initial_batch())
        return data.DataLoader(dataset, batch_sampler=batches)

    def build_validation_data_loader(self):
        return data.DataLoader(points(16, seed=2), batch_size=8)  # whole, on every rank


class Schedulers(Classifier):
    """A model for each step mode and frequency."""

    def __init__(self, context):
        self.context, self.parts = context, {}
        for mode in LRScheduler.StepMode:
            for frequency in (1, 2):
                model = self.model = context.wrap_model(network(3, 1, 2))
                optimizer = context.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=0.5))
                scheduler = lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.8)
                scheduler = context.wrap_lr_scheduler(scheduler, mode, frequency=frequency)
                self.parts[f"{mode.name}/{frequency}"] = model, optimizer, scheduler

    def train_batch(self, batch, epoch_idx, batch_idx):
        rates = {}
        for name, (model, optimizer, scheduler) in self.parts.items():
            self.context.backward(functional.cross_entropy(model(batch[0]), batch[1]))
            self.context.step_optimizer(optimizer)
            if name == "MANUAL_STEP/1" and batch_idx % 6 == 5:
                scheduler.step()
            rates[name] = scheduler.get_last_lr()[0]
        return rates


class Recall(pytorch.MetricReducer):
    def __init__(self):
        self.reset()

    def reset(self):
        self.found = self.wanted = 0

    def update(self, guesses, labels):
        self.found += int((guesses & labels).sum())
        self.wanted += int(labels.sum())

    def per_slot_reduce(self):
        return self.found, self.wanted

    def cross_slot_reduce(self, per_slot_metrics):
        found, wanted = map(sum, zip(*per_slot_metrics, strict=True))
        return {"recall": found / wanted, "positives": wanted}


class Reducers(Classifier):
    def __init__(self, context):
        super().__init__(context)
        self.recall = context.wrap_reducer(Recall())
        self.median = context.wrap_reducer(
            lambda losses: np.median(np.concatenate(losses)), name="median", for_training=False
        )

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.recall.update(self.model(batch[0]).argmax(1), batch[1])
        return super().train_batch(batch_idx, epoch_idx, batch)["loss"]

    def evaluate_batch(self, batch, batch_idx):
        scores = self.model(batch[0])
        losses = functional.cross_entropy(scores, batch[1], reduction="none")
        self.recall.update(scores.argmax(1), batch[1])
        self.median.update(losses.numpy())
        values = {"validation_loss": losses.mean(), "total": losses.sum(), "index": batch_idx}
        return values | {"worst": losses.max(), "least": losses.min()}

    def evaluation_reducer(self):
        how = pytorch.Reducer
        means = {"validation_loss": how.AVG, "index": how.AVG}
        return means | {"total": how.SUM, "worst": how.MAX, "least": how.MIN}


class Gan(PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.generator = context.wrap_model(network(2, 3, 3, seed=1))
        self.critic = context.wrap_model(network(3, 3, 1, seed=2))
        self.for_generator, self.for_critic = (
            context.wrap_optimizer(torch.optim.Adam(model.parameters(), 0.02, betas=(0.5, 0.999)))
            for model in (self.generator, self.critic)
        )

    def build_callbacks(self):
        return {"recorder": Recorder(self.context)}

    def build_training_data_loader(self):
        pairs = data.TensorDataset(points(40, 1).tensors[0], points(40, 3).tensors[0][:, :2])
        return DataLoader(pairs, batch_size=self.context.get_per_slot_batch_size())

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        real, noise = batch
        self.critic.requires_grad_(False)
        fake = self.generator(noise)
        fooling = functional.softplus(-self.critic(fake)).mean()
        self.context.backward(fooling)
        self.context.step_optimizer(self.for_generator)

        self.critic.requires_grad_(True)
        on_real = functional.softplus(-self.critic(real)).mean()
        on_fake = functional.softplus(self.critic(fake.detach())).mean()
        self.context.backward(on_real)
        self.context.backward(on_fake)
        self.context.step_optimizer(self.for_critic)
        return {"generator": fooling, "critic": on_real + on_fake}

    def evaluate_full_dataset(self, data_loader):
        real, noise = map(torch.cat, zip(*data_loader, strict=True))
        return {"validation_loss": (self.generator(noise).mean(0) - real.mean(0)).norm()}
