"""From a file's bytes to YAML events, with the ways that editors and people mangle it in mind."""

from __future__ import annotations

import codecs
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import yaml

from harness.config.problems import ConfigError, nearest

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 50

# libyaml is many times faster, and takes a tab wherever YAML 1.2 takes one inside a line.
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_BYTE_ORDER_MARKS = {  # UTF-32's come first, because one begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")
# In the indentation, or after a key or a dash, YAML would take these for part of a name.
_FALSE_SPACE = re.compile(
    "^ *(?:- +)*(?:[\\w.-]+:|-)?([\xa0\u2000-\u200b\u202f\u3000\ufeff])", re.MULTILINE
)
_IDLE_TABS = re.compile(r"^(?:[ \t]+(?=#|$)| *-[ \t]+)", re.MULTILINE)

# YAML would end `{lr: ${hyperparameters.lr}}` at the reference's brace, so while it parses,
# those braces are two code points that Unicode reserves for a program's internal use.
_REFERENCE = re.compile(r"\$\{([\w.-]+)\}")
_MASKED_REFERENCE = re.compile("\\$\ufdd0([\\w.-]+)\ufdd1")


class Unreadable(Exception):
    """The text is not YAML that we take."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(line, message)
        self.line = line
        self.message = message


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        match = nearest(path.name, (each.name for each in path.parent.glob("*.y*ml")))
        hint = f"; did you mean {str(path.with_name(match))!r}?" if match else ""
        raise ConfigError(f"{path}: no such file{hint}") from None
    except IsADirectoryError:
        example = next(iter(sorted(path.glob("*.y*ml"))), path / "experiment.yaml")
        raise ConfigError(f"{path}: this is a folder; name a file, such as {example}") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(
            f"{path}: the file is over 1 MB; keep data in a file of its own, and give its path"
        )
    return _decode(content)


def _decode(content: bytes) -> str:
    encoding = _encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        byte = f"0x{content[error.start]:02x}"
        raise Unreadable(
            line, f"byte {byte} is not {encoding.upper()} text; save the file as UTF-8"
        ) from None


def _encoding(content: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if content.startswith(mark):
            return encoding
    # With no mark, YAML tells UTF-16 by the zero byte of its first character.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(content[:2].find(0), "utf-8")


def events(text: str) -> Iterator[yaml.Event]:
    text = re.sub(r"\r\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    if found := _CONTROL.search(text):
        raise Unreadable(
            _line_at(text, found.start()), f"{character(found[0])} cannot stand in YAML; remove it"
        )
    if found := _FALSE_SPACE.search(text):
        raise Unreadable(
            _line_at(text, found.start()),
            f"{character(found[1])} is not a space to YAML; type a plain one",
        )
    text = _IDLE_TABS.sub(lambda found: found[0].replace("\t", " "), text)
    try:
        for event in yaml.parse(_REFERENCE.sub("$\ufdd0\\1\ufdd1", text), _Parser):
            if isinstance(event, yaml.ScalarEvent):
                event.value = _MASKED_REFERENCE.sub(r"${\1}", event.value)
            yield event
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text.split("\n")) from None


def character(char: str) -> str:
    return f"the character U+{ord(char):04X} ({unicodedata.name(char, 'control').lower()})"


def _line_at(text: str, index: int) -> int:
    return text.count("\n", 0, index) + 1


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> Unreadable:
    """Says what the parser's complaint usually means, at the line that needs the change."""
    assert error.problem_mark is not None
    last = max((number for number, text in enumerate(lines, 1) if text.strip()), default=1)
    line = min(error.problem_mark.line + 1, last)
    opened = min(error.context_mark.line + 1, last) if error.context_mark else line
    problem, context, text = error.problem or "", error.context or "", lines[line - 1]
    if "nesting depth" in problem:  # libyaml reads ahead, and may meet its own limit first.
        return Unreadable(line, f"the file is nested more than {MAX_DEPTH} deep")
    if re.match(r" *\t", text) and "flow" not in context:
        return Unreadable(line, "the line is indented with a tab; YAML takes only spaces")
    if marker := next((n for n, each in enumerate(lines, 1) if each.startswith("<<<<<<< ")), 0):
        return Unreadable(marker, "a merge conflict starts here; resolve it")
    if fence := next((n for n, each in enumerate(lines, 1) if each.startswith("```")), 0):
        return Unreadable(fence, "this ``` is Markdown's code fence, not YAML; remove it")
    if "escape" in problem or "hex" in problem:
        message = "a backslash in double quotes starts an escape; use single quotes"
        return Unreadable(line, message)
    if "quoted scalar" in context:
        return Unreadable(opened, "the quote that opens here is never closed")
    if "flow" in context:
        bracket = "]" if "sequence" in context else "}"
        return Unreadable(opened, f"a comma or the closing {bracket!r} is missing ({problem})")
    if "simple key" in context:
        return Unreadable(opened, "expected 'key: value', with a space after the colon")
    if "mapping values" in problem:
        if text.count(": ") > 1:
            return Unreadable(line, "a value that contains ': ' needs quotes, or no space there")
        return Unreadable(
            line, "a key cannot start here; check its indentation, and the ': ' on the line above"
        )
    if "block" in context:
        return Unreadable(line, f"check the indentation and quotes of this line ({problem})")
    if "cannot start any token" in problem or "alias" in context:
        return Unreadable(line, "a value that starts with one of * & @ ` % needs quotes")
    return Unreadable(line, f"not valid YAML: {problem}")
