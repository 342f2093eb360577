"""A file means what YAML 1.2 says, however it was saved; or it is refused with the cause."""

import codecs
import json
import math
import re
from pathlib import Path

import pytest

from harness.config import ConfigError, load

SAMPLE = """\
name: café
data:
  sizes:
    - 1
    - 2  # two

  note: |
    one
    two
searcher:
  max_length: {epochs: 3}
"""


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-4", 1e-4), ("1.0e4", 1e4), ("-.5", -0.5), ("2.", 2.0), ("-.inf", -math.inf)],
        *[("010", 10), ("0o10", 8), ("0x1f", 31), ("+3", 3), ("50_000", 50000)],
        *[("true", True), ("False", False), ("~", None), ("null", None), ("", None)],
        *[(text, text) for text in ("yes", "no", "on", "None", "2024-03-05", "1:30", "1.2.3", "=")],
        *[("'1e-4'", "1e-4"), ("!!str 5", "5"), ("!!float 5", 5.0)],
    ],
)
def test_scalars_are_read_as_yaml_1_2(read, text, value):
    found = read(f"data:\n  x: {text}").config.data["x"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "content",
    [
        *(SAMPLE.encode(each) for each in ("utf-8-sig", "utf-16", "utf-32")),
        *(SAMPLE.encode(each) for each in ("utf-16-le", "utf-16-be")),
        codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.replace("\n", "\r").encode(),
        SAMPLE.replace(": ", ":\t").replace("- ", "-\t").replace("  # ", "\t# ").encode(),
        SAMPLE.replace("\n\n", "\n\t\n\t# comment\n").replace("café", "café \t").encode(),
        f"%YAML 1.2\n---\n{SAMPLE}...\n".encode(),
        f"---\n{SAMPLE}---\n".encode(),
        f"{SAMPLE}\x1a".encode(),
        SAMPLE.rstrip().encode(),
    ],
    ids=lambda content: "",
)
def test_the_way_a_file_was_saved_does_not_matter(read, content):
    config = read(content).config
    assert (config.name, config.data) == ("café", {"sizes": [1, 2], "note": "one\ntwo\n"})


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("{a: &x 1, b: *x, c: &x 2, d: *x}", {"a": 1, "b": 1, "c": 2, "d": 2}),
        ("{a: &x [&x 1], b: *x}", {"a": [1], "b": [1]}),
        ("{a: &k <<, *k : {b: 1}, c: {'<<': 2}}", {"a": "<<", "<<": {"b": 1}, "c": {"<<": 2}}),
        ("{a: ! 5, b: !!int '5', c: ! [1]}", {"a": "5", "b": 5, "c": [1]}),
        ("{a: it\u2019s 1\xa0km, b: '\u22121'}", {"a": "it\u2019s 1\xa0km", "b": "\u22121"}),
    ],
)
def test_the_corners_of_yaml_keep_their_meaning(read, text, data):
    assert read(f"data: {text}").config.data == data


def test_a_fault_under_an_anchor_is_listed_once(faults):
    assert len(faults("data:\n  a: &a {x: 1, x: 2}\n  b: *a\n  c: {<<: *a}")) == 1


def test_json_is_read_too(read):
    config = read(SAMPLE).config
    assert read(json.dumps(config.model_dump(), indent="\t").encode()).config == config


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("data:\n\tx: 1", 2, r"in '\tx: 1'; indent evenly and without tabs"),
        ("data:\n  x: 1\n\ty: 1", 3, "without tabs"),
        ("data:\n  x: 1\n\xa0\xa0y: 1", 3, r"'\xa0' is not a space"),
        ("data:\n  x:\xa01", 2, r"'\xa0' is not a space"),
        ("data:\n  x: 0.1\xa0", 2, "type it again as 0.1"),
        ("data:\n  x\u200b: 1", 2, r"really 'x\u200b'; type it again as x"),
        ("data:\n  x: 1e\u22124", 2, "type it again as 1e-4"),
        ("name: \u201cdigits\u201d", 1, "typographic quotes"),
        ("```yaml\nname: a\n```", 1, "token in '```yaml'"),
        ("name: a\n<<<<<<< HEAD\nlabels: []\n=======\n>>>>>>> b", 3, "from line 2"),
        ("name: a\nentrypoint: trial: Mine", 2, "single quotes"),
        ("name: a\ndescription:text\nlabels: []", 3, "from line 2"),
        ("data: {epochs:10}", 1, "space after the colon"),
        ("name: 'a\nlabels: []", 1, "quoted scalar from line 1"),
        ("labels: [a, b\nname: a", 2, "flow sequence from line 1"),
        ("data:\n    x: 1\n  y: 2", 3, "indent evenly"),
        ("data:\n  x: 1\n    y: 2", 3, "indent evenly"),
        ('data:\n  root: "C:\\Users\\me"', 2, "single quotes"),
        ("data:\n  match: *.bias", 2, "single quotes"),
        ("data:\n  x: *other", 2, "quote it if it is text"),
        ("data:\n  x: {{ x }}", 2, "a key must be a name"),
        ("data:\n  x: !!python/name:math.pi", 2, "'!!python/name:math.pi' is not supported"),
        ("data:\n  x: !!python/tuple [1]", 2, "not supported"),
        ("name: a\n---\nname: b", 3, "a second document"),
        ("name: a\ndescription: \x1b[0m", 2, "U+001B"),
        ("data:\n  <<: !mine {x: 1}", 2, "'!mine' is not supported"),
        ("data:\n  <<: 3", 2, "<< merges a mapping"),
        (b"name: a\n# caf\xe9\n", 2, "save the file as UTF-8"),
        (b"# nothing\n", 1, "empty"),
        (b"- name: a\n", 1, "not a list"),
    ],
)
def test_a_mangled_file_is_refused_with_its_line_and_cause(faults, text, line, cause):
    [fault] = faults(text)
    assert fault.startswith(f"experiment.yaml:{line}: ")
    assert cause in fault


def test_a_duplicate_key_names_both_lines(faults):
    assert faults("data:\n  x: 1\n  y: 2\n  'x': 3") == [
        "experiment.yaml:4: data.x: duplicate key; it is also on line 2"
    ]


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later(read):
    text = """
        data:
          a: &a {x: 1, y: 1}
          b: &b {x: 2, y: 2, z: 2}
          c: {y: 3, <<: [*a, *b]}
    """
    assert read(text).config.data["c"] == {"x": 1, "y": 3, "z": 2}


def test_a_fault_in_a_merged_key_is_placed_at_the_anchor(faults):
    [fault] = faults("data:\n  base: &base\n    device: gpu\nresources:\n  <<: *base")
    assert fault.startswith("experiment.yaml:3: resources.device: ")


def doubling(line, first="[x, x]"):
    later = "".join(
        f"  a{i}: {line.replace('#', str(i)).replace('?', f'a{i - 1}')}\n" for i in range(1, 45)
    )
    return f"data:\n  a0: &a0 {first}\n{later}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# " + "x" * 2**20, "over 1 MB"),
        ("data: " + "[" * 200_000, "more than 50 deep|nesting depth"),  # libyaml may notice first.
        ("- " * 500_000, "more than 50 deep"),
        ("data: [" + "1," * 500_000, "more than 100,000 values"),
        (doubling("&a# [[*?]]"), "more than 50 deep"),
        (doubling("&a# [*?, *?]"), "more than 100,000 values"),
        (doubling("&a# {<<: [*?, *?]}", first="{x: 1}"), "more than 100,000 values"),
        (f"data:\n  a: &a {'x' * 500_000}\n  b: [{'*a, ' * 1000}]", "more than 100,000 values"),
        ("data: &a {x: [*a]}", "no value marked &a has ended"),
        ("data: &a {<<: *a}", "no value marked &a has ended"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_beyond_the_limits_is_refused(faults, text, cause):
    [fault] = faults(text)
    assert re.search(cause, fault)


def test_fifty_levels_are_allowed_and_no_more(read, faults):
    assert read("data:\n  x: " + "[" * 48 + "]" * 48).config.data["x"]
    assert "50 deep" in faults("data:\n  x: " + "[" * 49 + "]" * 49)[0]


def test_a_missing_file_or_a_folder_suggests_the_file(read):
    read(SAMPLE)
    with pytest.raises(ConfigError, match=r"no such file; did you mean 'experiment\.yaml'"):
        load(Path("experiment.yml"))
    with pytest.raises(ConfigError, match=r"is a folder; name a file, such as experiment\.yaml"):
        load(Path())


def test_a_mapping_is_copied_as_plain_data(tmp_path):
    source = {"data": {"root": tmp_path, "size": (1, 2)}, "searcher": {"max_length": {"epochs": 1}}}
    experiment = load(source, ["data.size.0=5"], project=tmp_path)
    assert experiment.config.data == {"root": str(tmp_path), "size": [5, 2]}
    assert source["data"]["size"] == (1, 2)


def test_a_mapping_that_no_file_could_hold_is_refused():
    with pytest.raises(ConfigError, match=r"data\.f: a function cannot be recorded"):
        load({"data": {"f": lambda: 1}})
    endless = {}
    endless["data"] = endless
    with pytest.raises(ConfigError, match="more than 50 deep"):
        load(endless)
