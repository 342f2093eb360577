"""Fine-tunes a language model with peft's LoRA, and leaves the adapter in the run's folder.

model = AutoModelForCausalLM.from_pretrained("runs/lora/adapter")
"""

import random
import re
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness

IGNORED = -100  # the label that Hugging Face's losses leave out


def reference_sentences(max_words):
    """From Python's language reference."""
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]+\.(?= )", text)))
    random.Random(0).shuffle(sentences)
    return [sentence for sentence in sentences if 3 <= len(sentence.split()) <= max_words]


class SaveAdapter(harness.Callback):
    """Keeps `adapter/` at the latest checkpoint's weights."""

    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer

    def on_checkpoint_write_end(self, checkpoint_dir):  # on rank 0 alone
        folder = self.context.get_run_folder() / "adapter"
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


class LoraLanguageModel(harness.Trial):
    def __init__(self, context):
        self.context = context
        name, rank = context.get_hparam("model"), context.get_hparam("lora_rank")
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token

        # Each rank would draw its own dropout, which `harness verify` could not match.
        no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        base = AutoModelForCausalLM.from_pretrained(name, use_cache=False, **no_dropout)
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=2 * rank,
            target_modules=["c_attn"],
            fan_in_fan_out=True,  # GPT-2 keeps its weights transposed.
        )
        self.model = context.wrap_model(get_peft_model(base, lora))
        self.optimizer = context.build_optimizer("main", self.model)

        data = context.get_data_config()
        sentences, held_out = reference_sentences(data["max_words"]), data["validation_sentences"]
        self.validation_set = sentences[:held_out]
        self.training_set = sentences[held_out:][: data["training_sentences"]]

    def build_callbacks(self):
        return {"adapter": SaveAdapter(self.model, self.tokenizer)}

    def build_training_data_loader(self):
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.training_set, batch_size, shuffle=True, collate_fn=self.pad)

    def build_validation_data_loader(self):
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.validation_set, batch_size, collate_fn=self.pad)

    build_prediction_data_loader = build_validation_data_loader

    def pad(self, sentences):
        return self.tokenizer(sentences, padding=True, return_tensors="pt")

    def loss_and_tokens(self, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        return self.model(**batch, labels=labels).loss, int((labels[:, 1:] != IGNORED).sum())

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss, tokens = self.loss_and_tokens(batch)
        self.context.backward(loss, weight=tokens)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch, batch_idx):
        return {"loss": harness.Weighted(*self.loss_and_tokens(batch))}

    def predict_batch(self, batch):
        """Each sentence, with the model's guess at the token after each of its own."""
        tokens, is_real = batch["input_ids"], batch["attention_mask"].bool()
        guesses = self.model(**batch).logits.argmax(dim=-1)
        return {
            "sentence": self.tokenizer.batch_decode(tokens, skip_special_tokens=True),
            # Without the padding, which depends on the other sentences in the batch.
            "guesses": [row[mask] for row, mask in zip(guesses, is_real, strict=True)],
        }
