"""Strict JSON, format versions, and files that are replaced whole or not at all."""

from __future__ import annotations

import errno
import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from harness.errors import StorageError, UsageError

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def to_strict_json(value: Any) -> Any:
    """Arrays become lists, and numbers that JSON lacks become the strings in `NON_FINITE`."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    # A long double's `tolist` is a long double again.
    if hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return to_strict_json(plain)
    return str(value)


def from_strict_json(value: Any) -> Any:
    """Turn the strings in `NON_FINITE` back into numbers."""
    if isinstance(value, str):
        return NON_FINITE.get(value, value)
    if isinstance(value, dict):
        return {key: from_strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [from_strict_json(item) for item in value]
    return value


def flatten(mapping: Mapping[Any, Any], separator: str = ".") -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    flat = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            for inner, leaf in flatten(value, separator).items():
                flat[f"{key}{separator}{inner}"] = leaf
        else:
            flat[str(key)] = value
    return flat


def differences(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """For each dotted key whose value is not the same in all of `settings`, its values."""
    flat = [flatten(to_strict_json(each)) for each in settings]
    keys = dict.fromkeys(key for each in flat for key in each)
    # An empty section is no setting of its own: the keys that others have in it are listed.
    columns = {
        key: [None if each.get(key) == {} else each.get(key) for each in flat] for key in keys
    }
    return {key: values for key, values in columns.items() if values.count(values[0]) < len(values)}


def refuse_newer_format(found: int, known: int, where: object) -> None:
    if found > known:
        raise UsageError(
            f"{where} has format {found}, and this version of trial-harness reads up to "
            f"format {known}. Upgrade trial-harness to open it."
        )


def read_document(path: Path, known_format: int, shape: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Read a JSON object that has a `format` number.

    `shape` gives the type, or the shape, under each key. One that ends in `?` may be left out.
    """
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {reason(error)}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is damaged: it is not valid JSON ({error}).") from None
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise UsageError(f"{path} was not written by trial-harness: it has no format number.")
    refuse_newer_format(document["format"], known_format, path)
    if misfit := next(_misfits(document, shape), None):
        raise UsageError(f"{path} is damaged: {misfit} is missing or not valid.")
    return from_strict_json(document)


def _misfits(document: dict[str, Any], shape: Mapping[str, Any]) -> Iterator[str]:
    for entry, expected in shape.items():
        key = entry.removesuffix("?")
        if (value := document.get(key)) is None and entry.endswith("?"):
            continue
        is_nested = isinstance(expected, dict)
        if key not in document or not isinstance(value, dict if is_nested else expected):
            yield key
        elif is_nested:
            yield from (f"{key}.{inner}" for inner in _misfits(document[key], expected))


def write_document(path: Path, document: Mapping[str, Any]) -> None:
    write_file(path, json.dumps(to_strict_json(document), indent=2).encode() + b"\n")


def write_file(path: Path, content: bytes) -> None:
    with writing(path), replacing(path) as file:
        file.write(content)


def require_free(path: Path, force: bool) -> None:
    """Refuse an output that exists, unless `force`, and one that could not be a file."""
    if len(path.parts) > 1 and path.parts[0].endswith(":"):
        raise UsageError(f"The output must be a file on this machine, not a {path.parts[0]}// URL.")
    try:
        path.lstat()  # From Python 3.14 on, `exists` hides every error.
    except FileNotFoundError:
        return
    except OSError as error:
        raise UsageError(f"Cannot use {path}: {reason(error)}.") from None
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give the name of a file.")
    if not force:
        raise UsageError(f"{path} exists. Choose another name, or replace it with --force.")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete."""
    draft = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Explain a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {reason(error)}.") from None


def is_storage_fault(error: BaseException) -> bool:
    """Also if it was the trial's own code that found the disk full."""
    return isinstance(error, StorageError) or _is_disk_full(error)


def _is_disk_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def reason(error: BaseException) -> str:
    """Why storage failed, as part of a sentence."""
    if _is_disk_full(error):
        return f"the disk is full ({getattr(error, 'strerror', error)})"
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
