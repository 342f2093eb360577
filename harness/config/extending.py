"""`extends: base.yaml`: finds the files that an experiment builds on, and merges them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.config.document import MAX_BYTES, MAX_NODES
from harness.config.draft import Draft, parse_draft, text_of
from harness.config.problems import ConfigError, Places, Problem, misspelt, paths_in, shown
from harness.config.ranges import KINDS
from harness.config.references import SECTION
from harness.config.variables import with_variables
from optimizer_registry.errors import KeyPath, suggestion

KEY = "extends"
MAX_BASES = 20

_FREE_FORM = "data", SECTION
_RANGE_KEYS = {key for kind in KINDS.values() for key in kind.model_fields} - {"type"}
# Each of these mappings is one value, such as `{epochs: 3}`. Half of another would spoil it.
_WHOLE_VALUES = (
    *("max_length", "min_validation_period", "min_checkpoint_period", "aggregation_frequency"),
    *("clip", "freeze_to", "warmup", "length", "every", "at"),
)


def with_bases(draft: Draft, file: Path | None, folder: Path) -> Draft:
    """`draft` on top of all that it extends. It is in `file`, and its bases start from `folder`."""
    if KEY not in draft.raw:
        return draft
    merged = Draft({}, Places(draft.places.file))
    chain = {os.path.realpath(file): str(file)} if file else {}
    for layer, has_bases in _Bases(draft).layers(draft, folder, chain):
        merged.faults += layer.faults
        _Merge(merged, layer, checks_spelling=has_bases).run()
    return merged


class _Bases:
    """Reads each base once, so that one that two files share undoes the changes of neither."""

    def __init__(self, draft: Draft) -> None:
        self._seen: set[str] = set()
        self._characters, self._values = 0, len(draft.places.lines)

    def layers(
        self, draft: Draft, folder: Path, chain: dict[str, str]
    ) -> Iterator[tuple[Draft, bool]]:
        """Bases first, each with whether it has bases. `chain` has the files that led here."""
        names = _take_names(draft)
        for at, name in names.items():
            file = _tidy(folder / os.path.expanduser(name))
            if (real := os.path.realpath(file)) in chain:
                circle = [*chain.values(), str(file)][list(chain).index(real) :]
                raise _refusal(draft, at, f"the files extend each other: {' -> '.join(circle)}")
            if real not in self._seen:
                self._seen.add(real)
                base = self._read(file, draft, at)
                yield from self.layers(base, file.parent, chain | {real: str(file)})
        yield draft, bool(names)

    def _read(self, file: Path, named_in: Draft, at: KeyPath) -> Draft:
        if len(self._seen) > MAX_BASES:
            raise _refusal(named_in, at, f"an experiment may have at most {MAX_BASES} base files")
        if not os.path.isfile(file):
            raise _refusal(named_in, at, _absence_of(file))
        text = text_of(file)
        self._characters += len(text)
        if self._characters > MAX_BYTES:
            raise _refusal(named_in, at, "the base files together are over 1 MB")
        base = parse_draft(text, str(file))
        self._values += len(base.places.lines)
        if self._values > MAX_NODES:
            raise _refusal(named_in, at, f"the files together have over {MAX_NODES:,} values")
        return base


def _take_names(draft: Draft) -> dict[KeyPath, str]:
    """Removes `extends`, and returns each file that it names by its key."""
    own = with_variables(Draft({KEY: draft.raw.pop(KEY, None)}, draft.places))
    if own.faults:
        raise own.error()
    if (value := own.raw[KEY]) is None:
        return {}
    is_list = isinstance(value, list)
    names = {(KEY, n): name for n, name in enumerate(value)} if is_list else {(KEY,): value}
    for at, name in names.items():
        if not (isinstance(name, str) and name and name.isprintable()) or "://" in name:
            message = f"expected the path of a file, such as base.yaml, not {shown(name)}"
            raise _refusal(draft, at, message)
    return names


def _tidy(file: Path) -> Path:
    """Without `..`, unless a symbolic link makes that another place."""
    short = Path(os.path.normpath(file))
    return short if os.path.realpath(short.parent) == os.path.realpath(file.parent) else file


def _absence_of(file: Path) -> str:
    if os.path.exists(file):
        return f"{file} is not a file"
    if "\\" in file.name:
        return f"there is no {file}; separate folders with /"
    if "," in file.name:
        return f"there is no {file}; for several files, write [a.yaml, b.yaml]"
    beside = os.listdir(file.parent) if os.access(f"{file.parent}/", os.R_OK) else []
    hint = suggestion(file.name, (name for name in beside if name.endswith(("yaml", "yml"))), None)
    return f"there is no {file}{hint or '; a path starts from the folder of the file that has it'}"


def _refusal(draft: Draft, at: KeyPath, message: str) -> ConfigError:
    return ConfigError(f"{draft.places.of(at)}: {KEY}: {message}")


class _Merge:
    """Lays one file over what its bases have made."""

    def __init__(self, merged: Draft, layer: Draft, *, checks_spelling: bool) -> None:
        self._merged, self._layer, self._checks_spelling = merged, layer, checks_spelling

    def run(self) -> None:
        lines, storage = self._merged.places.lines, "checkpoint_storage"
        both = self._merged, self._layer
        if {type(draft.raw.get(storage)) for draft in both} == {str, dict}:
            for draft in both:
                if isinstance(url := draft.raw[storage], str):
                    draft.raw[storage] = {"url": url}
                    if line := draft.places.lines.get((storage,)):
                        draft.places.lines[storage, "url"] = line
        self._merge(self._merged.raw, self._layer.raw, ())
        lines.update(self._layer.places.lines)

    def _merge(self, base: dict[Any, Any], own: dict[Any, Any], path: KeyPath) -> None:
        lines = self._merged.places.lines
        lines.pop(path, None)
        if self._checks_spelling and path[:1] == (SECTION,) and "type" not in base:
            self._check_spelling(base, own, path)
        for key, value in own.items():
            at, inherited = (*path, key), base.get(key)
            if isinstance(inherited, dict) and at in self._layer.blanks:
                message = (
                    f"is empty here, but {self._merged.places.of(at)} fills it; remove this line "
                    "to keep that, or write null to drop it"
                )
                self._note(Problem(at, message))
            elif _merges(inherited, value, at):
                self._merge(base[key], value, at)
            else:
                for replaced in paths_in(inherited, at):
                    lines.pop(replaced, None)
                base[key] = value
                if value is None and inherited is not None and not _is_free_form(at):
                    del base[key]

    def _check_spelling(self, base: dict[Any, Any], own: dict[Any, Any], path: KeyPath) -> None:
        untouched = [key for key in base if key not in own]
        new = [key for key in own if key not in base]
        # The search takes a time in proportion to the product, and nobody types that many names.
        for key in new if len(new) * len(untouched) < 2_000 else ():
            if match := misspelt(str(key), untouched):
                place = self._merged.places.of((*path, match))
                message = f"did you mean {match!r}, from {place}? To have both, write both here"
                self._note(Problem((*path, key), message))

    def _note(self, problem: Problem) -> None:
        self._merged.faults.append(self._layer.places.describe(problem, {}))


def _merges(inherited: Any, value: Any, path: KeyPath) -> bool:
    """Whether `value` changes some keys of what is inherited, rather than replacing it."""
    if not (isinstance(inherited, dict) and isinstance(value, dict)):
        return False
    if not _is_free_form(path):
        return path[-1] not in _WHOLE_VALUES or "args" in path
    if path[0] != SECTION:
        return True
    return value.keys() <= _RANGE_KEYS if "type" in inherited else "type" not in value


def _is_free_form(path: KeyPath) -> bool:
    return len(path) > 1 and path[0] in _FREE_FORM
