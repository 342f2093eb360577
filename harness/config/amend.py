"""Copies of a config with a few keys changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from harness.config.models import Config


def amend(config: Config, changes: Mapping[str, Any]) -> Config:
    """`config` with the value at each dotted key replaced, validated again."""
    fields = config.model_dump(mode="json")
    for key, value in changes.items():
        *parents, name = key.split(".")
        section = fields
        for parent in parents:
            section = section[parent]
        section[name] = value
    return Config.model_validate(fields)


def as_single(config: Config) -> Config:
    """The config of one trial that runs by itself, for its full length."""
    kept = {"metric", "smaller_is_better", "max_length", "early_stopping"}
    return amend(config, {"searcher": config.searcher.model_dump(mode="json", include=kept)})
