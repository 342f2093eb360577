"""Outputs of any nesting are joined, and written, alike however the samples were cut."""

import csv
import json
import pickle
from collections import OrderedDict, namedtuple
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import HarnessError, UsageError
from harness.prediction.columns import JoinedColumns, Splitter
from harness.prediction.file import PredictionFile
from harness.prediction.outputs import Output, portable

SAMPLES = 7
CUTS = [0, 2, 4, 5, SAMPLES]
ALL = torch.arange(SAMPLES)
TEXTS = ["plain", 'a "b", c\nd', "007", "né ☃", "", "x" * 40, "NaN"]


def send(splitter, predict, cuts):
    for start, stop in pairwise(cuts):
        sent = pickle.dumps(Output(portable(predict(ALL[start:stop])), stop - start))
        splitter.add(pickle.loads(sent))
    splitter.flush()


def joined(predict, cuts=CUTS, notices=None):
    columns = JoinedColumns()
    send(
        splitter := Splitter(columns.add, pytest.fail if notices is None else notices.append),
        predict,
        cuts,
    )
    return splitter.nested(columns.joined())


def written(path, predict, cuts=CUTS, notify=lambda _: None):
    with closing(PredictionFile(path, False, notify)) as file:
        send(Splitter(file.add, notify), predict, cuts)
        file.finish()
    return path


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def logits(rows):
    return (rows[:, None] + torch.tensor([0.1, 0.7])).sin()


def texts(rows):
    return [TEXTS[row] for row in rows]


def detections(rows):
    """The first samples have none, so their batch shows no type."""
    return [
        {
            "boxes": torch.full((n // 2, 4), n / 4) if n > 1 else torch.zeros(0),
            "tags": ["a"] * (n // 2),
        }
        for n in rows.tolist()
    ]


def padded(rows):
    return rows[:, None].expand(-1, int(rows.max()) + 1)


nestings = st.recursive(
    st.sampled_from([(), (1,), (2,), (3, 2), (0,)]).map(lambda shape: ("leaf", shape)),
    lambda inner: st.tuples(
        st.sampled_from([list, tuple, dict]), st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=6,
)


def output_of(nesting, rows, salt=1):
    kind, content = nesting
    if kind == "leaf":
        return (rows * salt).view(-1, *[1] * len(content)).expand(-1, *content)
    parts = [output_of(each, rows, salt * 5 + place) for place, each in enumerate(content)]
    return {f"k{place}": each for place, each in enumerate(parts)} if kind is dict else kind(parts)


@given(nestings, st.sets(st.integers(1, SAMPLES - 1), max_size=5))
@settings(max_examples=150)
def test_any_nesting_in_any_cuts_is_the_output_of_one_batch(nesting, cuts):
    same(
        joined(lambda rows: output_of(nesting, rows), [0, *sorted(cuts), SAMPLES]),
        output_of(nesting, ALL),
    )


def test_containers_and_types_survive_without_the_trials_classes():
    Pair = namedtuple("Pair", "low high")

    @dataclass
    class Result:
        half: torch.Tensor
        nothing: None = None

    def predict(rows):
        return OrderedDict(
            pair=Pair(rows.numpy(), tuple(texts(rows))),
            top=logits(rows).requires_grad_().topk(1),
            result=Result(logits(rows).bfloat16()),
            files=np.array([Path(f"{row}.png") for row in rows.tolist()]),
            sparse=logits(rows).to_sparse(),
        )

    found = joined(predict)
    np.testing.assert_array_equal(found["pair"].low, ALL.numpy(), strict=True)
    assert found["pair"].high == TEXTS and found["files"] == [f"{n}.png" for n in range(SAMPLES)]
    same(found["top"].indices, logits(ALL).topk(1).indices)
    same(found["result"], {"half": logits(ALL).bfloat16(), "nothing": None})
    same(found["sparse"], logits(ALL))


def test_a_buffer_that_is_used_again_does_not_change_earlier_outputs():
    buffer = torch.zeros(2)
    first = portable([buffer, buffer.numpy()])
    buffer += 1
    assert not first[0].any() and not first[1].any()


def test_rows_of_unequal_shape_are_kept_in_a_list():
    assert [each["tags"] for each in joined(detections)] == [
        ["a"] * (n // 2) for n in range(SAMPLES)
    ]
    rows = joined(padded, notices=(notices := []))
    assert [row.tolist() for row in rows] == [
        [n] * size for n, size in enumerate([2, 2, 4, 4, 5, 7, 7])
    ]
    assert len(notices) == 1 and "shape [2] in one batch and [4] in another" in notices[0]


def test_a_list_is_read_by_the_first_batch_that_shows_what_it_is():
    same(joined(lambda rows: [logits(rows), -logits(rows)]), [logits(ALL), -logits(ALL)])
    same(joined(lambda rows: list(logits(rows))), list(logits(ALL)))
    with pytest.raises(HarnessError, match="return a tuple or a dict"):
        joined(lambda rows: [logits(rows), -logits(rows)], cuts=[0, 2, 4])


def nested_deeply(rows):
    (itself := []).append(itself)
    return itself


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda rows: None, "returned no outputs"),
        (lambda rows: {"loss": rows.sum(), "x": rows}, r"output\['loss'\] is a single value"),
        (lambda rows: (rows.sum(), logits(rows)), r"output\[0\] is a single value"),
        (lambda rows: [rows.sum(), logits(rows)], r"output\[0\] is a single value"),
        (lambda rows: logits(rows).T, "has a length of 2, in a batch of 1 sample"),
        (lambda rows: rows.squeeze(), r"squeeze\(\)"),
        (lambda rows: ["a", "b", "c"], "has a length of 3, in a batch of 2 samples"),
        (lambda rows: {"cache": object()}, r"output\['cache'\] is a object"),
        (lambda rows: {f"k{rows[0]}": rows}, r"\['k0'\] in one batch, and \['k2'\] in another"),
        (lambda rows: (rows, rows if rows[0] else None), "None in some batches"),
        (lambda rows: (rows, None if rows[0] else rows), "None in some batches"),
        (lambda rows: {(1, 2): rows}, "has the key"),
        (nested_deeply, "contains itself"),
    ],
)
def test_what_is_not_a_row_for_each_sample_is_refused_by_name(predict, message):
    with pytest.raises(HarnessError, match=message):
        joined(predict)


def table(rows):
    parts = {"logits": logits(rows).bfloat16(), "is_odd": rows % 2 == 1}
    return {"id": rows.numpy(), "text": texts(rows), "head": parts}


EXPECTED_LOGITS = logits(ALL).bfloat16().float().numpy()


def test_numpy_reads_its_formats_without_pickle(tmp_path):
    with np.load(written(tmp_path / "out.npz", table)) as found:
        assert list(found) == ["id", "text", "head.logits", "head.is_odd"]
        assert found["text"].tolist() == TEXTS and found["head.is_odd"].dtype == bool
        np.testing.assert_array_equal(found["head.logits"], EXPECTED_LOGITS, strict=True)
    found = np.load(
        written(tmp_path / "out.npy", lambda rows: [n or 0 for n in (rows // 4 / 2).tolist()]),
        mmap_mode="r",
    )
    assert found.tolist() == [0, 0, 0, 0, 0.5, 0.5, 0.5]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out.npy", "out.npz"]


READERS = {
    ".parquet": pd.read_parquet,
    ".jsonl": lambda path: pd.read_json(path, lines=True, dtype=False, precise_float=True),
    ".csv": lambda path: pd.read_csv(path, keep_default_na=False),
}


@pytest.mark.parametrize("suffix", READERS)
def test_pandas_reads_a_row_for_each_sample(tmp_path, suffix):
    frame = READERS[suffix](written(tmp_path / f"out{suffix}", table))
    assert frame["id"].tolist() == ALL.tolist() and frame["text"].tolist() == TEXTS
    assert frame["head.is_odd"].tolist() == (ALL % 2 == 1).tolist()
    found = (
        frame[["head.logits.0", "head.logits.1"]] if suffix == ".csv" else [*frame["head.logits"]]
    )
    np.testing.assert_array_equal(np.float32(found), EXPECTED_LOGITS)


def plain(cell):
    return [plain(each) for each in cell] if isinstance(cell, list | np.ndarray) else cell


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_two_formats_keep_rows_of_unequal_shape(tmp_path, suffix):
    def predict(rows):
        notes = [{"words": [("a", n)]} if n > 4 else None for n in rows.tolist()]
        return {"found": detections(rows), "tokens": padded(rows).half(), "note": notes}

    frame = READERS[suffix](written(tmp_path / f"out{suffix}", predict))
    assert list(frame) == ["found.boxes", "found.tags", "tokens", "note.words"]
    assert plain([*frame["found.boxes"]]) == [each["boxes"].tolist() for each in detections(ALL)]
    assert plain([*frame["found.tags"]]) == [each["tags"] for each in detections(ALL)]
    assert plain([*frame["tokens"]])[3:5] == [[3] * 4, [4] * 5]
    assert plain([*frame["note.words"].dropna()]) == [[{"0": "a", "1": n}] for n in (5, 6)]


@pytest.mark.parametrize("suffix", [".npz", *READERS])
def test_a_file_does_not_depend_on_the_cuts(tmp_path, suffix):
    def read(name, cuts):
        path = written(tmp_path / f"{name}{suffix}", table, cuts)
        return {key: plain([*each]) for key, each in READERS.get(suffix, np.load)(path).items()}

    assert read("whole", [0, SAMPLES]) == read("single", range(SAMPLES + 1))


def test_text_in_a_csv_file_is_never_a_formula(tmp_path):
    cells, notices = ["=1+1", "+1", "-1", "@A1", " =1", "\t1", "a=b"], []

    def predict(rows):
        gaps = [None if n < 3 else -n for n in rows.tolist()]
        return {
            "=name": [cells[row] for row in rows],
            "array": np.array(cells)[rows.numpy()],
            "n": gaps,
        }

    path = written(tmp_path / "out.csv", predict, notify=notices.append)
    header, *rows = csv.reader(path.read_text().splitlines())
    assert header == ["'=name", "array", "n"] and len(notices) == 1
    assert (
        [row[0] for row in rows]
        == [row[1] for row in rows]
        == [f"'{c}" for c in cells[:-1]] + ["a=b"]
    )
    assert [row[2] for row in rows] == ["", "", "", "-3", "-4", "-5", "-6"]


def test_json_lines_are_strict(tmp_path):
    path = written(tmp_path / "out.jsonl", lambda rows: rows / rows)
    rows = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]
    assert rows[:2] == [{"output": "NaN"}, {"output": 1.0}]
    assert pd.read_json(path, lines=True)["output"].isna().sum() == 1


def mixed(rows):
    return [n if n < 3 else "many" for n in rows.tolist()]


@pytest.mark.parametrize(
    ("name", "predict", "message", "remedy"),
    [
        ("a.npy", table, "can hold one array", ".npz"),
        ("a.npy", padded, r"shape \[2\], and others \[4\]", ".parquet"),
        ("a.npz", detections, "`boxes`: some samples", ".parquet"),
        ("a.csv", detections, "`boxes`: some samples", ".jsonl"),
        ("a.npz", lambda rows: [[1] * n for n in rows.tolist()], "differ in shape", ".parquet"),
        ("a.npz", lambda rows: [n or None for n in rows.tolist()], "has None", ".parquet"),
        ("a.npz", lambda rows: [{f"k{n // 2}": 1} for n in rows], "only some samples", ".parquet"),
        ("a.npz", mixed, "both text and numbers", ".jsonl"),
        ("a.parquet", mixed, "cannot hold the output `output`", ".jsonl"),
        ("a.jsonl", lambda rows: {"a.b": rows, "a": {"b": rows}}, "both be called `a.b`", None),
    ],
)
def test_what_a_format_cannot_hold_leaves_no_file(tmp_path, name, predict, message, remedy):
    with pytest.raises(HarnessError, match=message) as caught:
        written(tmp_path / name, predict)
    assert not list(tmp_path.iterdir())
    if remedy:
        assert remedy in str(caught.value)
        assert written(tmp_path / f"b{remedy}", predict).stat().st_size


def test_nothing_is_replaced_unless_by_force(tmp_path):
    with closing(PredictionFile(path := tmp_path / "out.npy", False, print)) as file:
        send(Splitter(file.add, print), logits, CUTS)
        path.write_text("another's")
        with pytest.raises(HarnessError, match="appeared meanwhile"):
            file.finish()
    [other] = set(tmp_path.iterdir()) - {path}
    assert path.read_text() == "another's" and len(np.load(other)) == SAMPLES
    with pytest.raises(UsageError, match="--force"):
        PredictionFile(path, False, print)
    with pytest.raises(UsageError, match=r"end it in \.npy"):
        PredictionFile(tmp_path / "out.pt", False, print)
