"""Fine-tunes a language model on sentences of varying length, from Python's language reference."""

import math
import random
import re
from pydoc_data.topics import topics

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness


def reference_sentences(max_words):
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]+\.(?= )", text)))
    random.Random(0).shuffle(sentences)
    return [sentence for sentence in sentences if 3 <= len(sentence.split()) <= max_words]


def per_token(batches):
    loss = sum(mean * tokens for mean, tokens in batches) / sum(tokens for _, tokens in batches)
    return {"loss": loss, "perplexity": math.exp(loss)}


class LanguageModel(harness.Trial):
    def __init__(self, context):
        self.context = context
        name = context.get_hparam("model")
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token

        # Each rank would draw its own dropout, which `harness verify` could not match.
        no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        model = AutoModelForCausalLM.from_pretrained(name, use_cache=False, **no_dropout)
        model.activation_checkpointing_enable()
        model.disable_input_require_grads()  # or backward would run through the frozen blocks
        self.model = context.wrap_model(model)
        self.optimizer = context.build_optimizer("main", self.model)
        self.validation_losses = context.wrap_reducer(per_token, for_training=False)

        data = context.get_data_config()
        sentences, held_out = reference_sentences(data["max_words"]), data["validation_sentences"]
        self.validation_set = sentences[:held_out]
        self.training_set = sentences[held_out:][: data["training_sentences"]]

    def build_training_data_loader(self):
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.training_set, batch_size, shuffle=True, collate_fn=self.pad)

    def build_validation_data_loader(self):
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.validation_set, batch_size, collate_fn=self.pad)

    def pad(self, sentences):
        return self.tokenizer(sentences, padding=True, return_tensors="pt")

    def loss_and_tokens(self, batch):
        hidden = self.model.transformer(**batch).last_hidden_state
        is_target = batch["attention_mask"][:, 1:].bool()
        targets = batch["input_ids"][:, 1:][is_target]
        with torch.autocast(hidden.device.type, enabled=False):  # logits in full precision
            logits = self.model.lm_head(hidden[:, :-1][is_target])
        return F.cross_entropy(logits, targets), len(targets)

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss, tokens = self.loss_and_tokens(batch)
        # Every token counts the same, whichever rank or batch of the window it falls in.
        self.context.backward(loss, weight=tokens)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch, batch_idx):
        loss, tokens = self.loss_and_tokens(batch)
        self.validation_losses.update((loss.item(), tokens))
        return {}
