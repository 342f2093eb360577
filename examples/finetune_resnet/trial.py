"""Fine-tunes an ImageNet model from timm. The whole fastai routine is in experiment.yaml."""

import timm
import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F
from torch.utils.data import TensorDataset, random_split

import harness


def enlarged_digits(size, mean, std):
    """scikit-learn's digits, as the normalized colour images that the model was trained on."""
    digits = load_digits()
    grey = F.interpolate(torch.Tensor(digits.images)[:, None] / 16, size, mode="bilinear")
    images = (grey - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    return TensorDataset(images, torch.tensor(digits.target))


class FineTuning(harness.Trial):
    def __init__(self, context):
        self.context = context
        model = timm.create_model(context.get_hparam("model"), pretrained=True, num_classes=10)
        self.model = context.wrap_model(model)
        self.optimizer = context.build_optimizer("main", self.model)

        data, pretraining = context.get_data_config(), model.pretrained_cfg
        images = enlarged_digits(data["image_size"], pretraining["mean"], pretraining["std"])
        sizes = [data["training_images"], data["validation_images"]]
        self.training_set, self.validation_set, _ = random_split(
            images, [*sizes, len(images) - sum(sizes)], torch.Generator().manual_seed(0)
        )

    def build_training_data_loader(self):
        # BatchNorm cannot train on a last batch that leaves a rank one image.
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.training_set, batch_size, shuffle=True, drop_last=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(self.validation_set, self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.model(images), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch, batch_idx):
        images, labels = batch
        logits = self.model(images)
        return {"loss": F.cross_entropy(logits, labels), "accuracy": logits.argmax(1) == labels}
