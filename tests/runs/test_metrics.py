"""metrics.jsonl and TensorBoard's events hold each row exactly once."""

import json
import math

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.runs import RunFolder, read_metrics


def tensorboard(folder):
    events = EventAccumulator(str(folder.tensorboard_dir)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def write(folder, keep_rows, rows):
    log = folder.metrics_log(keep_rows)
    for kind, batches, loss in rows:
        log.append(kind, batches, 0, {"loss": loss})
    log.sync()
    log.close()


def rows_of(folder):
    rows = read_metrics(folder.metrics_file)
    return [(row["kind"], row["batches"], row["metrics"]["loss"]) for row in rows]


def test_rows_are_strict_json_whatever_the_values(tmp_path):
    folder = RunFolder(tmp_path)
    log = folder.metrics_log(0)
    metrics = {
        "loss": math.nan,
        "huge": 1e300,
        "top": {"1": np.float32(0.5), "5": torch.tensor(-math.inf)},
        "matrix": np.array([[1.0, math.inf]]),
        "sample": "two\nlines",
    }
    log.append("validation", 10, 1, metrics)
    row = json.loads(folder.metrics_file.read_text(), parse_constant=pytest.fail)
    scalars = tensorboard(folder)  # Both show a row at once.
    log.close()
    assert (row["kind"], row["batches"], row["epoch"]) == ("validation", 10, 1)
    strict = {"loss": "NaN", "top": {"1": 0.5, "5": "-Infinity"}, "matrix": [[1.0, "Infinity"]]}
    assert row["metrics"] == metrics | strict
    assert next(read_metrics(folder.metrics_file))["metrics"]["matrix"] == [[1.0, math.inf]]
    assert math.isnan(scalars.pop("validation/loss")[0][1])
    assert scalars == {
        "validation/huge": [(10, math.inf)],
        "validation/top/1": [(10, 0.5)],
        "validation/top/5": [(10, -math.inf)],
    }


def test_resuming_drops_exactly_the_rows_after_the_checkpoint(tmp_path):
    folder = RunFolder(tmp_path)
    write(folder, 0, [("training", 1, 9), ("training", 2, 9)])
    write(folder, 0, [("training", 1, 1), ("validation", 1, 9), ("training", 2, 9)])
    write(folder, 1, [("validation", 1, 2), ("training", 2, 9)])
    write(folder, 2, [("training", 2, 3)])
    assert rows_of(folder) == [("training", 1, 1), ("validation", 1, 2), ("training", 2, 3)]
    assert tensorboard(folder) == {"training/loss": [(1, 1), (2, 3)], "validation/loss": [(1, 2)]}


def test_a_torn_last_row_is_passed_over_and_then_replaced(tmp_path):
    folder = RunFolder(tmp_path)
    write(folder, 0, [("training", 1, 1), ("training", 2, 9)])
    for path in folder.metrics_file, *folder.tensorboard_dir.iterdir():
        path.write_bytes(path.read_bytes()[:-7])
    assert rows_of(folder) == [("training", 1, 1)]
    write(folder, 2, [("training", 2, 2)])
    assert rows_of(folder) == [("training", 1, 1), ("training", 2, 2)]
    assert tensorboard(folder) == {"training/loss": [(1, 1), (2, 2)]}


def test_tensorboard_can_be_switched_off(tmp_path):
    folder = RunFolder(tmp_path)
    log = folder.metrics_log(0)
    log.tensorboard = False
    log.append("training", 1, 0, {"loss": 1})
    log.close()
    assert rows_of(folder) == [("training", 1, 1)]
    assert not folder.tensorboard_dir.exists()
