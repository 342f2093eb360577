"""Rewrites Determined's experiment file as ours, and keeps what has no place there."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any, Literal

from harness.config import Problem
from harness.determined import entrypoint, keys
from harness.determined.imports import standing_in
from harness.determined.origin import Origin, Use, locate
from harness.errors import UsageError
from harness.system import temporary_environment

# Ignored keys that trials read back from `get_experiment_config()`. Others may hold credentials.
_READABLE = re.compile(r"bind_mounts|debug|project|records_per_epoch|workspace|(res|opt)\w+\..*")


@dataclass
class Translation:
    """What the ranks must know of a project beyond its config. It is pickled to each."""

    ignored: dict[str, Any] = field(default_factory=dict)
    variables: list[str] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)
    length_from: Literal["script", "file", "flag"] = "file"
    """Who gave `searcher.max_length`. Where it is the script, the config's is a placeholder."""
    notices: list[str] = field(default_factory=list)

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """The imports and the variables that the project expects. Ranks inherit both."""
        with temporary_environment(), standing_in():
            for name, _, value in (entry.partition("=") for entry in self.variables):
                unset = dict.fromkeys(re.findall(r"\$\{?(\w+)", value), "")
                os.environ[name] = Template(value).safe_substitute(unset | dict(os.environ))
            yield


def translate(raw: dict[str, Any], home: Path, overrides: Sequence[str]) -> Translation:
    """Rewrite `raw` in place, and return what has no place in it."""
    searcher = keys.section(raw, "searcher")
    keys.map_searcher(searcher)
    storage = keys.map_storage(keys.section(raw, "checkpoint_storage"))
    translation = Translation(
        variables=keys.take_variables(raw), origin=_take_origin(raw, home, storage)
    )
    ignored = keys.take_ignored(raw)
    translation.ignored = {key: value for key, value in ignored.items() if _READABLE.fullmatch(key)}
    with translation.surroundings():
        command = entrypoint.parse(raw["entrypoint"])
    if command.backend == "torch":
        keys.section(raw, "distributed").setdefault("backend", "torch")
    if command.trial:
        raw["entrypoint"] = command.trial
        translation.variables += [f"{name}={value}" for name, value in command.variables.items()]
    elif not command.is_module and not (home / command.argv[0]).is_file():
        raise Problem(("entrypoint",), f"{home / command.argv[0]} does not exist")
    elif any(re.match(r"\s*searcher\.max_length\b", override) for override in overrides):
        translation.length_from = "flag"
    elif searcher.get("max_length") is None:
        translation.length_from, searcher["max_length"] = "script", {"batches": 1}
    keys.keep_text_literal(raw)
    translation.notices = list(_notices(list(ignored), command.launcher_options, home))
    return translation


def _take_origin(raw: dict[str, Any], home: Path, storage: Path | None) -> Origin:
    uuid = keys.section(raw, "searcher").pop("source_checkpoint_uuid", None)
    asked: list[tuple[tuple[str, ...], Use, Any]] = [
        (("latest_checkpoint",), "resume", raw.pop("latest_checkpoint", None)),
        (("searcher", "source_checkpoint_uuid"), "warm start", uuid),
    ]
    for path, use, name in asked:
        if name is None:
            continue
        try:
            return Origin(locate(str(name), [home, storage] if storage else [home]), use)
        except UsageError as error:
            raise Problem(path, str(error)) from None
    return Origin()


def _notices(ignored: list[str], launcher_options: list[str], home: Path) -> Iterator[str]:
    if launcher_options:
        ignored = [*ignored, f"the launcher's {shlex.join(launcher_options)}"]
    if ignored:
        yield f"Ignored, since there is no cluster: {', '.join(ignored)}."
    if "checkpoint_storage.type" in ignored:
        yield "Checkpoints go to the run's folder, unless you set checkpoint_storage.url."
    if (home / "startup-hook.sh").is_file():
        yield "startup-hook.sh is not run, since it is meant for a container. Run it if need be."
