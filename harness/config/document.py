"""Builds plain data from YAML or from a Python mapping, within limits, keeping each key's line."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from harness.config import scalars
from harness.config.problems import KeyPath, Problem, shown
from harness.config.text import MAX_DEPTH, Unreadable, character, events

MAX_NODES = 100_000

_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
_TOO_MANY = f"expands to more than {MAX_NODES:,} values"
_STANDARD_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {"int": int, "float": float, "bool": bool, "null": type(None)}
_INVISIBLE = re.compile("[\xa0\xad\u2000-\u200b\u202f\u2060\u3000\ufeff]")
_TYPOGRAPHIC_QUOTES = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")
_DASHES = re.compile("[\u2010-\u2014\u2212]")


@dataclass
class Document:
    value: Any
    lines: dict[KeyPath, int]
    faults: list[tuple[int, Problem]]
    """Faults that did not stop the reading, with their lines."""


@dataclass
class _Node:
    """A value as written. An alias shares its anchor's node, so nothing is expanded yet."""

    content: Any
    """A scalar, a list of nodes, or a dict of (line of the key, node)."""
    line: int
    size: int = 1
    height: int = 0


def parse(text: str) -> Document:
    composer = _Composer(events(text))
    root = composer.document()
    lines = {(): root.line}
    return Document(_expand(root, (), lines), lines, composer.faults)


def weight(scalar: Any) -> int:
    """How many nodes a scalar counts as. Long text counts more, or repeating it would be free."""
    return 1 + len(scalar) // 100 if isinstance(scalar, str) else 1


def _expand(node: _Node, path: KeyPath, lines: dict[KeyPath, int]) -> Any:
    def child(key: Any, line: int, value: _Node) -> Any:
        lines[(*path, key)] = line
        return _expand(value, (*path, key), lines)

    if isinstance(node.content, dict):
        return {key: child(key, *entry) for key, entry in node.content.items()}
    if isinstance(node.content, list):
        return [child(index, item.line, item) for index, item in enumerate(node.content)]
    return node.content


class _Composer:
    """Checks the limits as events arrive, so a file beyond them costs no more than one within."""

    def __init__(self, stream: Iterator[yaml.Event]) -> None:
        self.faults: list[tuple[int, Problem]] = []
        self._events = stream
        self._anchors: dict[str, _Node | None] = {}  # None while the anchor's value is being read.
        self._nodes = 0

    def document(self) -> _Node:
        root = _Node(None, 1)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), ())
                if root.content is None:
                    root = node
                elif node.content is not None:
                    raise Unreadable(_line(event), "a second document starts here; remove the ---")
        return root

    def _node(self, event: Any, path: KeyPath) -> _Node:
        if isinstance(event, yaml.AliasEvent):
            node = self._alias(event)
            self._admit(event, node.size, len(path) + node.height)
            return node
        if event.anchor:
            self._anchors[event.anchor] = None
        if isinstance(event, yaml.ScalarEvent):
            node = _Node(self._scalar(event, path), _line(event), weight(event.value))
            self._admit(event, node.size, len(path))
        else:
            node = self._collection(event, path)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _admit(self, event: yaml.Event, size: int, depth: int) -> None:
        self._nodes += size
        if depth > MAX_DEPTH:
            raise Unreadable(_line(event), f"the file is {_TOO_DEEP}")
        if self._nodes > MAX_NODES:
            raise Unreadable(_line(event), f"the file {_TOO_MANY}, counting each use of an alias")

    def _alias(self, event: yaml.AliasEvent) -> _Node:
        name = str(event.anchor)
        if name not in self._anchors:
            message = f"*{name} refers to no anchor &{name} above it; if it is text, quote it"
            raise Unreadable(_line(event), message)
        if (node := self._anchors[name]) is None:
            raise Unreadable(_line(event), f"*{name} is inside &{name}, so it would never end")
        return node

    def _collection(self, start: Any, path: KeyPath) -> _Node:
        if start.tag not in (None, "!", f"{_STANDARD_TAG}map", f"{_STANDARD_TAG}seq"):
            raise _unknown_tag(start)
        before = self._nodes
        self._admit(start, 1, len(path) + 1)
        content: Any
        if isinstance(start, yaml.SequenceStartEvent):
            content = [self._node(event, (*path, i)) for i, event in enumerate(self._children())]
            children = content
        else:
            content = self._mapping(path)
            children = [node for _, node in content.values()]
        height = 1 + max((child.height for child in children), default=0)
        return _Node(content, _line(start), self._nodes - before, height)

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: KeyPath) -> dict[Any, tuple[int, _Node]]:
        own: dict[Any, tuple[int, _Node]] = {}
        merged: dict[Any, tuple[int, _Node]] = {}
        for event in self._children():
            line, key = _line(event), self._key(event, path)
            value = self._node(next(self._events), (*path, key))
            if key == "<<" and _is_plain(event):
                for source in value.content if isinstance(value.content, list) else [value]:
                    if not isinstance(source.content, dict):
                        raise Unreadable(line, "<< merges a mapping, or a list of mappings")
                    merged = source.content | merged
            elif key in own:
                self._fault(event, (*path, key), f"duplicate key; it is also on line {own[key][0]}")
            else:
                own[key] = (line, value)
        return merged | own

    def _key(self, event: Any, path: KeyPath) -> Any:
        key = self._node(event, path).content
        if isinstance(key, dict | list):
            message = "a key must be a name or a number; quote text that starts with { or ["
            raise Unreadable(_line(event), message)
        if isinstance(key, str) and _is_plain(event):
            if found := _INVISIBLE.search(key):
                self._fault(event, (*path, key), f"the key contains {character(found[0])}")
            elif re.fullmatch(r"\w+:[-+.\w]+", key) and _is_number(key.partition(":")[2]):
                self._fault(event, (*path, key), "put a space after the colon")
        return key

    def _scalar(self, event: yaml.ScalarEvent, path: KeyPath) -> Any:
        if event.tag is not None:
            return _tagged(event)
        if not _is_plain(event):
            return event.value
        if not event.value.isascii() and (fault := _typography(event.value)):
            self._fault(event, path, fault)
        return scalars.meaning(event.value)

    def _fault(self, event: yaml.Event, path: KeyPath, message: str) -> None:
        self.faults.append((_line(event), Problem(path, message)))


def _typography(text: str) -> str | None:
    """What a word processor or web page did to a value, if that changes its meaning."""
    if _TYPOGRAPHIC_QUOTES.fullmatch(text):
        return f"{shown(text)} has typographic quotes; use straight ones"
    retyped = _DASHES.sub("-", _INVISIBLE.sub("", text))
    if retyped != text and not isinstance(scalars.meaning(retyped), str):
        culprit = next(char for char in text if not char.isascii())
        return f"{shown(text)} contains {character(culprit)}; type it again as {retyped or 'null'}"
    return None


def _tagged(event: yaml.ScalarEvent) -> Any:
    name = str(event.tag).removeprefix(_STANDARD_TAG)
    if name in ("str", "!"):
        return event.value
    if name not in _SCALAR_TAGS:
        raise _unknown_tag(event)
    value = scalars.meaning(event.value)
    if name == "float" and type(value) is int:
        return float(str(value))
    if type(value) is not _SCALAR_TAGS[name]:
        raise Unreadable(_line(event), f"{shown(event.value)} is not a !!{name}")
    return value


def _unknown_tag(event: Any) -> Unreadable:
    tag = event.tag.replace(_STANDARD_TAG, "!!")
    return Unreadable(_line(event), f"the tag {shown(tag)} is not supported; write plain values")


def _is_number(text: str) -> bool:
    return isinstance(scalars.meaning(text), int | float)


def _is_plain(event: yaml.Event) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not event.style


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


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
        if isinstance(value, list | tuple):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        return _plain(value, path)

    return Document(copy(mapping, ()), {}, [])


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
