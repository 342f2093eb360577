"""A conditional GAN on scikit-learn's digits. Each validation saves a picture of its samples."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchvision.utils import save_image

import harness

NOISE, PIXELS, CLASSES = 16, 64, 10


class Conditional(nn.Module):
    """A perceptron that is also told which digit is meant."""

    def __init__(self, inputs, outputs, width=128):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs + CLASSES, width),
            nn.LeakyReLU(0.2),
            nn.Linear(width, width),
            nn.LeakyReLU(0.2),
            nn.Linear(width, outputs),
        )

    def forward(self, inputs, labels):
        return self.layers(torch.cat([inputs, 3 * F.one_hot(labels, CLASSES)], dim=1))


class GAN(harness.Trial):
    def __init__(self, context):
        self.context = context
        pixels, labels = load_digits(return_X_y=True)
        self.digits = TensorDataset(torch.Tensor(pixels) / 8 - 1, torch.tensor(labels))
        self.generator = context.wrap_model(Conditional(NOISE, PIXELS))
        self.critic = context.wrap_model(Conditional(PIXELS, 1))
        self.generator_optimizer = context.build_optimizer("generator", self.generator)
        self.critic_optimizer = context.build_optimizer("critic", self.critic)

    def build_training_data_loader(self):
        return harness.DataLoader(self.digits, self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(self.digits, len(self.digits))

    def generate(self, labels):
        noise = torch.randn(len(labels), NOISE, device=labels.device)  # Each rank draws its own.
        return self.generator(noise, labels).tanh()

    def train_batch(self, batch, epoch_idx, batch_idx):
        real, labels = batch
        fake = self.generate(labels)

        self.critic_optimizer.zero_grad()  # Drops what the generator's last loss left here.
        on_real, on_fake = self.critic(real, labels), self.critic(fake.detach(), labels)
        critic_loss = F.softplus(-on_real).mean() + F.softplus(on_fake).mean()
        critic_loss.backward()
        self.critic_optimizer.step()

        self.generator_optimizer.zero_grad()
        generator_loss = F.softplus(-self.critic(fake, labels)).mean()
        generator_loss.backward()
        self.generator_optimizer.step()
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}

    def evaluate_full_dataset(self, data_loader):
        """Runs on rank 0 alone, with the generator's averaged weights."""
        self.save_picture(self.context.get_run_folder() / "samples.png")
        real, labels = self.context.to_device(next(iter(data_loader)))
        distances = torch.cdist(self.generate(labels), real)
        return {
            # The share of samples whose nearest real image is the digit that was asked for.
            "legible": (labels[distances.argmin(1)] == labels).float().mean(),
            # From each real image to its nearest sample. It stays high if the generator collapses.
            "distance": distances.amin(0).mean(),
        }

    def save_picture(self, path, per_digit=6):
        labels = torch.arange(CLASSES, device=self.context.device).repeat(per_digit)
        ink = (self.generate(labels).view(-1, 1, 8, 8) + 1) / 2
        enlarged = F.interpolate(1 - ink, scale_factor=5)
        save_image(enlarged, path, nrow=CLASSES, padding=8, pad_value=1)
