"""Experiment files: from YAML to validated models, with errors that name the line and the key."""

from harness.config.experiment import Experiment
from harness.config.loading import dump_yaml, load
from harness.config.models import Config, Length, Period, Searcher
from harness.config.problems import ConfigError, Problem
from harness.config.ranges import Categorical, DoubleRange, IntRange, LogRange, Range

__all__ = [
    "Categorical",
    "Config",
    "ConfigError",
    "DoubleRange",
    "Experiment",
    "IntRange",
    "Length",
    "LogRange",
    "Period",
    "Problem",
    "Range",
    "Searcher",
    "dump_yaml",
    "load",
]
