"""The examples of what other wrappers break give a plain serial loop's weights."""

import dataclasses
import sys
from collections import Counter
from functools import cache, partial, wraps
from pathlib import Path

import pytest
import torch
from fastai import optimizer as fastai
from torch.utils.data import Subset

import harness
from tests.examples import serial
from tests.examples.projects import EXAMPLES, job
from tests.jobs import SETUPS, assert_same_weights, run_jobs

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
CASES = [(file, frequency) for file in serial.LOOPS for frequency in (1, 3)]
CONSTRUCTED = {
    "fastai_optimizer": {"Optimizer": 1},
    "fastai1_wrapper": {"OptimWrapper": 1, "Adam": 1},
    "two_optimizers": {"SGD": 1, "Adam": 1},
    "frozen_layers": {"SGD": 1},
    "pcgrad_by_hand": {"PCGrad": 1, "Adam": 1},
}
OWN_REGISTRIES = {"own_module": "registry.py", "own_package": "registry/__init__.py"}


class Watch(harness.Callback):
    """From before the trial is built until it shuts down: float64, and a count of constructors."""

    def __init__(self):
        self.calls = Counter()
        classes = [torch.optim.Optimizer, fastai.Optimizer]
        for module, name in [("optim_wrapper", "OptimWrapper"), ("pcgrad", "PCGrad")]:
            if module in sys.modules:
                classes.append(getattr(sys.modules[module], name))
        self.originals = {each: each.__init__ for each in classes}
        for each, original in self.originals.items():
            each.__init__ = self.counting(original)
        torch.set_default_dtype(torch.float64)

    def counting(self, original):
        @wraps(original)
        def construct(optimizer, *args, **kwargs):
            self.calls[type(optimizer).__name__] += 1
            original(optimizer, *args, **kwargs)

        return construct

    def on_trial_shutdown(self):
        torch.set_default_dtype(torch.float32)
        for each, original in self.originals.items():
            each.__init__ = original


def watched(trial_class, context):
    """The example's own trial, on the reference's few samples and in their order."""
    watch = Watch()

    class Watched(trial_class):
        def build_training_data_loader(self):
            return first_samples(super().build_training_data_loader())

        def build_validation_data_loader(self):
            return first_samples(super().build_validation_data_loader())

        def build_callbacks(self):
            return {"watch": watch}

        def found(self):
            return serial.weights_of(self.model), dict(watch.calls)

    return Watched(context)


def first_samples(loader):
    samples = Subset(loader.dataset, range(serial.SAMPLES))
    return dataclasses.replace(loader, dataset=samples, shuffle=False)


def small_job(file, frequency, project=None):
    return job(
        file,
        f"hyperparameters.global_batch_size={serial.BATCH_SIZE}",
        f"optimizations.aggregation_frequency={frequency}",
        f"searcher.max_length={{epochs: {serial.EPOCHS}}}",
        make=watched,
        project=project,
    )


def write_project(folder, registry_file):
    """The fastai example, but with its model's width taken from a `registry` of its own."""
    source = (EXAMPLES / "fastai_optimizer/trial.py").read_text()
    source = source.replace("nn.LayerNorm(64)", "nn.LayerNorm(registry.WIDTH)")
    assert "registry.WIDTH" in source
    (folder / registry_file).parent.mkdir(exist_ok=True)
    (folder / registry_file).write_text("WIDTH = 64\n")
    (folder / "trial.py").write_text(f"import registry\n{source}")
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    jobs = {case: small_job(*case) for case in CASES}
    jobs["one_cycle"] = small_job(HERE / "one_cycle.yaml", 1, EXAMPLES / "fastai_optimizer")
    for name, registry_file in OWN_REGISTRIES.items():
        project = write_project(tmp_path_factory.mktemp(name), registry_file)
        jobs[name] = small_job("fastai_optimizer/experiment.yaml", 3, project)
    return cache(partial(run_jobs, jobs))


reference = cache(serial.train)


def weights(results):
    assert not any(isinstance(result, str) for result in results), results
    return [dataclasses.replace(result, found=result.found[0]) for result in results]


@pytest.mark.parametrize(("file", "frequency"), CASES)
@pytest.mark.parametrize(("ranks", "backend"), SETUPS)
def test_gives_the_serial_weights(trained, ranks, backend, file, frequency):
    results = weights(trained(ranks, backend)[file, frequency])
    assert results[0].found[0].dtype == torch.float64
    assert_same_weights(results, reference(file, frequency))
    assert results[0].notices == []


@pytest.mark.parametrize(("ranks", "backend"), SETUPS)
def test_each_constructor_runs_once_per_rank(trained, ranks, backend):
    for file, frequency in CASES:
        calls = [result.found[1] for result in trained(ranks, backend)[file, frequency]]
        assert calls == [CONSTRUCTED[Path(file).parent.name]] * ranks, (file, frequency)


@pytest.mark.parametrize(("ranks", "backend"), SETUPS)
def test_a_frozen_layer_keeps_its_bits(trained, ranks, backend):
    with serial.seeded_in_float64():
        initial = serial.weights_of(serial.layered_model())
    for frequency in (1, 3):
        result = weights(trained(ranks, backend)["frozen_layers/experiment.yaml", frequency])[0]
        assert list(map(torch.equal, result.found, initial)) == [True] * 2 + [False] * 4


@pytest.mark.parametrize(("ranks", "backend"), SETUPS)
def test_a_yaml_file_gives_the_weights_of_fit_one_cycle(trained, ranks, backend):
    assert_same_weights(weights(trained(ranks, backend)["one_cycle"]), serial.fit_one_cycle())


@pytest.mark.parametrize("project", OWN_REGISTRIES)
@pytest.mark.parametrize(("ranks", "backend"), SETUPS)
def test_a_project_gets_its_own_registry_module(trained, ranks, backend, project):
    results = weights(trained(ranks, backend)[project])
    assert_same_weights(results, reference("fastai_optimizer/experiment.yaml", 3))
