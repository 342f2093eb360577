"""The examples of real work, at a tiny size on two ranks. Three of them download from the Hub."""

import math
from dataclasses import dataclass

import pytest
import torch
from PIL import Image

from harness.runs.checkpoints import export_weights, open_checkpoint
from harness.training.data.batches import digest
from tests.examples.projects import EXAMPLES, job
from tests.jobs import run_jobs

# The first test waits for the downloads and all the jobs.
pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

SENTENCES = 11  # three batches, of which the last is short


@dataclass
class Found:
    changed: set[str]
    """The parameters and buffers that training changed, as "model's number:name"."""
    digest: bytes
    detail: object


def compared(trial_class, context, detail=lambda trial: None):
    def tensors():
        return {
            f"{number}:{name}": tensor
            for number, model in enumerate(context.models)
            for name, tensor in model.state_dict().items()
        }

    def found():
        changed = {name for name, now in tensors().items() if not torch.equal(now, before[name])}
        parameters = [p for model in context.models for p in model.parameters()]
        return Found(changed, digest(parameters), detail(trial))

    trial = trial_class(context)
    before = {name: tensor.clone() for name, tensor in tensors().items()}
    trial.found = found
    return trial


def with_text(trial_class, context):
    return compared(trial_class, context, lambda t: (t.training_set, t.model.state_dict()))


def tiny(name, *overrides, make=compared):
    return job(f"{name}/experiment.yaml", *overrides, make=make)


def resnet(epochs):
    return tiny(
        "finetune_resnet",
        "data={image_size: 32, training_images: 8, validation_images: 4}",
        "hyperparameters.global_batch_size=8",
        f"searcher.max_length={{epochs: {epochs}}}",
        "min_validation_period={epochs: 0}",
    )


def gpt2(folder, *overrides):
    return tiny(
        "finetune_gpt2",
        f"hyperparameters.model={folder}",
        f"data={{max_words: 16, training_sentences: {SENTENCES}, validation_sentences: 5}}",
        *overrides,
        make=with_text,
    )


def lora(folder):
    return tiny(
        "finetune_lora",
        f"hyperparameters.model={folder}",
        f"data={{max_words: 16, training_sentences: {SENTENCES}, validation_sentences: 5}}",
        "optimizers.main={recipe: torch.SGD, args: {lr: 1.0}}",
        "hyperparameters.global_batch_size=11",
        "searcher.max_length={epochs: 2}",
        make=with_text,
    )


def multitask(combine):
    return tiny(
        "multitask", f"optimizers.main.combine={combine}", "searcher.max_length={batches: 40}"
    )


@pytest.fixture(scope="module")
def narrow_gpt2(tmp_path_factory):
    """distilgpt2's tokenizer and architecture, with few and random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    folder, name = tmp_path_factory.mktemp("gpt2"), "distilbert/distilgpt2"
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(name, n_embd=16, n_head=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gan_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gan")


@pytest.fixture(scope="module")
def lora_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def results(narrow_gpt2, gan_folder, lora_folder):
    """Rank 0's result of each job."""
    one_plain_step = [
        "optimizers.main={recipe: torch.SGD, args: {lr: 1.0}}",
        "optimizations={aggregation_frequency: 3, precision: fp32}",
    ]
    jobs = {
        "resnet, frozen": resnet(epochs=1),
        "resnet, unfrozen": resnet(epochs=2),
        "gpt2": gpt2(narrow_gpt2),
        "gpt2, one step": gpt2(narrow_gpt2, *one_plain_step),
        "lora": (*lora(narrow_gpt2), lora_folder),
        "keypoints": tiny(
            "keypoints",
            "data={training_images: 3, validation_images: 3}",
            "hyperparameters.global_batch_size=3",
            "optimizers.main.schedule=constant",
        ),
        "gan": (*tiny("gan", "searcher.max_length={batches: 4}"), gan_folder),
        "pcgrad": multitask("pcgrad"),
        "sum": multitask("sum"),
    }
    by_name = run_jobs(jobs, 2, "horovod", timeout=600)
    for name, (first, second) in by_name.items():
        assert not isinstance(first, str), f"{name}: {first}"
        assert first.outcome.state == "completed", name
        assert first.found.digest == second.found.digest, name
        assert not first.notices, name
    return {name: first for name, (first, _) in by_name.items()}


def test_resnet_trains_its_head_and_norms_first_and_then_everything(results):
    frozen, unfrozen = (results[f"resnet, {how}"].found.changed for how in ("frozen", "unfrozen"))
    assert {"0:fc.weight", "0:bn1.weight"} <= frozen
    assert not any("conv" in name for name in frozen)
    assert {"0:conv1.weight", "0:layer4.1.conv2.weight"} <= unfrozen


def test_gpt2_trains_its_top_blocks_in_bf16(results):
    result = results["gpt2"]
    blocks = {".".join(name.split(".")[1:3]) for name in result.found.changed}
    assert blocks == {"h.4", "h.5", "ln_f.weight", "ln_f.bias"}
    metrics = result.outcome.metrics
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))


def test_gpt2_steps_on_the_mean_over_all_tokens_of_a_window(results, narrow_gpt2):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sentences, trained = results["gpt2, one step"].found.detail
    tokenizer = AutoTokenizer.from_pretrained(narrow_gpt2, pad_token="<|endoftext|>")
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    assert len(sentences) == SENTENCES and len(batch["attention_mask"].sum(1).unique()) > 2
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    model = AutoModelForCausalLM.from_pretrained(narrow_gpt2)
    model(**batch, labels=labels).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    torch.testing.assert_close(trained, model.state_dict(), rtol=0, atol=1e-5)


def test_lora_ends_in_a_folder_that_from_pretrained_loads(results, narrow_gpt2, lora_folder):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sentences, trained = results["lora"].found.detail
    tokenizer = AutoTokenizer.from_pretrained(lora_folder / "adapter")
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(narrow_gpt2)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(base, config).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    untrained = model(**batch).logits
    for _ in range(2):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    loaded = AutoModelForCausalLM.from_pretrained(lora_folder / "adapter")(**batch).logits
    torch.testing.assert_close(loaded, model(**batch).logits, rtol=0, atol=1e-5)
    assert (loaded - untrained).abs().max() > 1e-3

    checkpoint, file = open_checkpoint(lora_folder), lora_folder / "trained.pt"
    export_weights(checkpoint, file, trainable=True)
    assert set(torch.load(file)) == {name for name in trained if "lora_" in name}


def test_keypoint_rcnn_trains_all_but_its_backbone(results):
    result = results["keypoints"]
    parts = {".".join(name.split(".")[:2]) for name in result.found.changed}
    assert "0:backbone.body" not in parts
    assert {"0:backbone.fpn", "0:rpn.head", "0:roi_heads.keypoint_head"} <= parts
    assert 0 <= result.outcome.metrics["keypoint_recall"] <= 1


def test_the_gan_trains_both_models_and_saves_a_picture(results, gan_folder):
    assert {name.split(":")[0] for name in results["gan"].found.changed} == {"0", "1"}
    with Image.open(gan_folder / "samples.png") as picture:
        assert len(picture.getcolors()) > 2


def test_both_ways_of_combining_learn_both_tasks_and_differ(results):
    for combine in ("pcgrad", "sum"):
        metrics = results[combine].outcome.metrics
        assert min(metrics["upper"], metrics["lower"]) > 0.4
    assert results["pcgrad"].outcome.metrics != results["sum"].outcome.metrics


def test_the_readme_has_every_experiment_file():
    readme = (EXAMPLES / "README.md").read_text()
    files = [file.relative_to(EXAMPLES.parent) for file in EXAMPLES.glob("*/experiment.yaml")]
    assert files
    assert [file for file in files if f"harness run {file}" not in readme] == []
