"""A small network on scikit-learn's digits, with its shape and its optimizer left to a search."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import harness


def digits() -> tuple[TensorDataset, TensorDataset]:
    """1,200 images to train on, and 597 to validate on."""
    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    parts = train_test_split(range(len(labels)), train_size=1200, stratify=labels, random_state=0)
    training, validation = (TensorDataset(*dataset[part]) for part in parts)
    return training, validation


class DigitsTrial(harness.Trial):
    def __init__(self, context: harness.TrialContext) -> None:
        self.context = context
        self.training_set, self.validation_set = digits()
        shape = context.get_hparam("model")  # A nested group is a plain dict.
        self.model = context.wrap_model(
            nn.Sequential(
                nn.Linear(64, shape["width"]),
                nn.ReLU(),
                nn.Dropout(shape["dropout"]),
                nn.Linear(shape["width"], 10),
            )
        )
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self) -> harness.DataLoader:
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.training_set, batch_size=batch_size, shuffle=True)

    def build_validation_data_loader(self) -> harness.DataLoader:
        return harness.DataLoader(self.validation_set, batch_size=256)

    def train_batch(self, batch: list[Tensor], epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        images, labels = batch
        loss = F.cross_entropy(self.model(images), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor]:
        images, labels = batch
        logits = self.model(images)
        return {
            "loss": F.cross_entropy(logits, labels),
            "accuracy": (logits.argmax(dim=1) == labels).float().mean(),
        }
