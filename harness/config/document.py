"""Builds plain data from YAML or from a Python mapping, within limits, keeping each key's line."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Mapping, MutableSequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from harness.config import scalars
from harness.config.problems import ConfigError, Problem, shown
from optimizer_registry.errors import KeyPath, suggestion

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 50
MAX_NODES = 100_000

_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
_TOO_MANY = f"expands to more than {MAX_NODES:,} values"
_SYNTAX_RULES = (
    "indent evenly and without tabs, put a space after a key's colon, close brackets and quotes, "
    "and put text that has symbols in single quotes"
)
_SCALAR_TAGS = {"!!int": int, "!!float": float, "!!bool": bool, "!!null": type(None)}

# YAML allows tabs on a blank line, before a comment and after a dash, but libyaml does not.
_IDLE_TABS = re.compile(r"^(?:[ \t]+(?=#|$)| *-[ \t]+)", re.MULTILINE)
# In the indentation, or after a key or a dash, YAML would take these for part of a name.
_FALSE_SPACE = re.compile(
    "^ *(?:- +)*(?:[\\w.-]+:|-)?([\xa0\u2000-\u200b\u202f\u3000\ufeff])", re.MULTILINE
)
# YAML would end `{lr: ${hyperparameters.lr}}` at the reference's brace, so while it parses,
# those braces are two code points that Unicode reserves for a program's internal use.
_INSIDE = r"([\w.-]+(?::-[\w./:~@+=-]*)?)"  # A variable may have a default.
_REFERENCE = re.compile(rf"\$\{{{_INSIDE}\}}")
_MASKED_REFERENCE = re.compile(f"\\$\ufdd0{_INSIDE}\ufdd1")


class Unreadable(Exception):
    """The text is not YAML that we take."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(line, message)
        self.line, self.message = line, message


class Quoted(str):
    """Text with a variable in it, which stays text whatever the variable holds."""


@dataclass
class Document:
    """A file's data, with the line of each key."""

    value: Any
    lines: dict[KeyPath, int] = field(default_factory=dict)
    faults: list[tuple[int, Problem]] = field(default_factory=list)
    """Faults that did not stop the reading, with their lines."""
    blanks: set[KeyPath] = field(default_factory=set)
    """The keys that have nothing after their colon."""


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        hint = suggestion(path.name, (each.name for each in path.parent.glob("*.y*ml")), None)
        raise ConfigError(f"{path}: no such file{hint}") from None
    except IsADirectoryError:
        example = min(path.glob("*.y*ml"), default=path / "experiment.yaml")
        raise ConfigError(f"{path}: this is a folder; name a file, such as {example}") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(
            f"{path}: the file is over 1 MB; keep data in a file of its own, and give its path"
        )
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Unreadable(line, f"not {error.encoding} text; save the file as UTF-8") from None


def parse(text: str) -> Document:
    roots = [root for root in _compose(text) if root.id != "scalar" or _scalar(root) is not None]
    if roots[1:]:
        raise Unreadable(_line(roots[1]), "this is a second document; remove the --- before it")
    builder = _Builder()
    value = builder.build(roots[0], (), roots[0]) if roots else None
    return Document(value, builder.lines, list(builder.faults.values()), builder.blanks)


def weight(scalar: Any) -> int:
    """How many nodes a scalar counts as. Long text counts more, or repeating it would be free."""
    return 1 + len(scalar) // 100 if isinstance(scalar, str) else 1


def _compose(text: str) -> list[Any]:
    text = text.lstrip("\ufeff").rstrip("\x1a")  # DOS ends a file with Ctrl-Z.
    if found := _FALSE_SPACE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise Unreadable(line, f"{found[1]!a} is not a space to YAML; type a plain one")
    text = _IDLE_TABS.sub(lambda found: found[0].replace("\t", " "), text)
    content = _REFERENCE.sub("$\ufdd0\\1\ufdd1", text).encode(errors="surrogatepass")
    try:
        return list(yaml.compose_all(content, _Loader))
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise Unreadable(line, f"{error.reason}; remove U+{error.character:04X}") from None
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark is not None
        at, start = error.problem_mark.line, error.context_mark
        if start and at >= len(text.splitlines()):  # The file ended before something was closed.
            at = start.line
        quote = "".join(f" in {shown(each)}" for each in text.splitlines()[at : at + 1])
        context = (
            f" {error.context} from line {start.line + 1}"
            if start and start.line < error.problem_mark.line
            else ""
        )
        raise Unreadable(at + 1, f"{error.problem}{quote}{context}; {_SYNTAX_RULES}") from None


class _Loader(yaml.composer.Composer, yaml.CBaseLoader):
    """PyYAML's composer on libyaml's parser. It stops at the first node that passes a limit."""

    def __init__(self, stream: bytes) -> None:
        yaml.CBaseLoader.__init__(self, stream)
        self._anchored: dict[str | None, tuple[Any, int]] = {}  # Each with its expanded size.
        self._depth = self._size = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            self.get_event()
            if (name := event.anchor) not in self._anchored:
                message = (
                    f"no value marked &{name} has ended before *{name}; quote it if it is text"
                )
                raise Unreadable(_line(event), message)
            node, size = self._anchored[name]
            self._admit(event, size)
            if node.id == "scalar" and isinstance(_scalar(node), str):  # As a key, it stays text.
                return yaml.ScalarNode("!!str", node.value, node.start_mark, style='"')
            return node
        before = self._size
        self._admit(event, weight(getattr(event, "value", None)))
        self.anchors = {}  # PyYAML would refuse an anchor's name a second time, which YAML allows.
        self._anchored.pop(event.anchor, None)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        node.tag = event.tag and event.tag.replace("tag:yaml.org,2002:", "!!", 1)  # As written.
        if not isinstance(node, yaml.ScalarNode) and node.tag not in (None, "!", "!!map", "!!seq"):
            raise _unknown_tag(node)
        self._anchored[event.anchor] = node, self._size - before
        return node

    def _admit(self, event: yaml.Event, size: int) -> None:
        self._size += size
        if self._depth > MAX_DEPTH:
            raise Unreadable(_line(event), f"the file is {_TOO_DEEP}")
        if self._size > MAX_NODES:
            raise Unreadable(_line(event), f"the file {_TOO_MANY}, counting each use of an alias")


class _Builder:
    """Turns nodes into plain data, expanding aliases and merges."""

    def __init__(self) -> None:
        self.lines: dict[KeyPath, int] = {}
        self.faults: dict[yaml.Node, tuple[int, Problem]] = {}  # An alias must not repeat one.
        self.blanks: set[KeyPath] = set()

    def build(self, node: Any, path: KeyPath, written_at: yaml.Node) -> Any:
        self.lines[path] = _line(written_at)
        if node.id == "scalar":
            value = _scalar(node)
            if not _is_plain(node):
                return Quoted(value) if "${env." in str(value) else value
            self._note(node, path, scalars.mistyping(node.value))
            if not node.value:
                self.blanks.add(path)
            return value
        if len(path) >= MAX_DEPTH:
            raise Unreadable(_line(node), f"the file is {_TOO_DEEP}, counting aliases")
        if node.id == "sequence":
            return [self.build(item, (*path, i), item) for i, item in enumerate(node.value)]
        entries = self._entries(node, path).items()
        return {name: self.build(value, (*path, name), key) for name, (key, value) in entries}

    def _entries(self, mapping: Any, path: KeyPath) -> dict[Any, tuple[Any, Any]]:
        """By each key's meaning, the nodes of the key and of its value."""
        own: dict[Any, tuple[Any, Any]] = {}
        merged: dict[Any, tuple[Any, Any]] = {}
        for key, value in mapping.value:
            if key.id != "scalar":
                message = "a key must be a name or a number; quote text that starts with { or ["
                raise Unreadable(_line(key), message)
            name = _scalar(key)
            if _is_plain(key):
                self._note(key, (*path, name), scalars.mistyping(key.value, is_key=True))
            if name == "<<" and not key.style:
                for source in value.value if value.id == "sequence" else [value]:
                    if source.id != "mapping":
                        raise Unreadable(_line(key), "<< merges a mapping, or a list of mappings")
                    merged = self._entries(source, path) | merged
            elif name in own:
                message = f"duplicate key; it is also on line {_line(own[name][0])}"
                self._note(key, (*path, name), message)
            else:
                own[name] = key, value
        return merged | own

    def _note(self, node: yaml.Node, path: KeyPath, fault: str | None) -> None:
        if fault:
            self.faults.setdefault(node, (_line(node), Problem(path, fault)))


def _scalar(node: Any) -> Any:
    text = _MASKED_REFERENCE.sub(r"${\1}", node.value)
    if node.tag is None:
        return text if node.style else scalars.meaning(text)
    if node.tag in ("!", "!!str"):
        return text
    if node.tag not in _SCALAR_TAGS:
        raise _unknown_tag(node)
    value = scalars.meaning(text)
    if node.tag == "!!float" and type(value) is int:
        return float(str(value))
    if type(value) is not _SCALAR_TAGS[node.tag]:
        raise Unreadable(_line(node), f"{shown(text)} is not a {node.tag}")
    return value


def _unknown_tag(node: Any) -> Unreadable:
    return Unreadable(
        _line(node), f"the tag {shown(node.tag)} is not supported; write plain values"
    )


def _is_plain(scalar: Any) -> bool:
    return not scalar.style and scalar.tag is None


def _line(marked: Any) -> int:
    return int(marked.start_mark.line) + 1


def from_python(mapping: Mapping[Any, Any]) -> Document:
    """A copy of `mapping` as the data that a file could have held, under the same limits."""
    nodes = 0

    def copy(value: Any, path: KeyPath) -> Any:
        nonlocal nodes
        nodes += weight(value)
        if len(path) > MAX_DEPTH or nodes > MAX_NODES:
            raise Problem(path[:2], _TOO_MANY if nodes > MAX_NODES else _TOO_DEEP)
        if isinstance(value, Mapping):
            return {_plain(key, path): copy(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, tuple | MutableSequence):  # Hydra's lists are no `list`.
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        return _plain(value, path)

    return Document(copy(mapping, ()))


def _plain(value: Any, path: KeyPath) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == ():  # numpy's scalars
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise Problem(
        path,
        f"a {type(value).__name__} cannot be recorded with the run; "
        "use numbers, text, lists and mappings",
    )
