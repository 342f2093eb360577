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
from harness.config.fields import is_command
from harness.config.models import Optimizations
from harness.determined import entrypoint, keys
from harness.determined.imports import standing_in
from harness.determined.origin import Origin, Use, locate
from harness.determined.usage import Usage, read_usage
from harness.errors import UsageError
from harness.system import temporary_environment

# Ignored keys that trials read back from `get_experiment_config()`. Others may hold credentials.
_READABLE = re.compile(r"bind_mounts|debug|project|records_per_epoch|workspace|(res|opt)\w+\..*")
_TWENTY_DAYS = 20 * 24 * 3600


@dataclass
class Translation:
    """What the ranks must know of a project beyond its config. It is pickled to each."""

    ignored: dict[str, Any] = field(default_factory=dict)
    variables: list[str] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)
    length_from: Literal["script", "file", "flag"] = "file"
    """Who gave `searcher.max_length`. Where it is the script, the config's is a placeholder."""
    notices: list[str] = field(default_factory=list)
    is_managed: bool = True
    """Whether an experiment file drives the run, which is Determined's "on the cluster"."""
    has_own_loop: bool = False
    """Whether the entrypoint is a script whose code does not call for `Trainer.fit`."""
    runs_once: bool = False
    """Whether that script gets one process and all the slots, as it does without a launcher."""
    is_plain: bool = False
    """Whether it has no call of `core.init` either, and so cannot be asked to stop."""
    time_metric: str | None = None
    has_own_unit: bool = False
    """Whether `max_length` is in batches only for want of the script's unit."""

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """The imports and the variables that the project expects. Ranks inherit both."""
        with temporary_environment(), standing_in():
            for name, _, value in (entry.partition("=") for entry in self.variables):
                unset = dict.fromkeys(re.findall(r"\$\{?(\w+)", value), "")
                os.environ[name] = Template(value).safe_substitute(unset | dict(os.environ))
            yield


def translate(
    raw: dict[str, Any], home: Path, overrides: Sequence[str], has_trial: bool = False
) -> Translation:
    """Rewrite `raw` in place, and return what has no place in it.

    With `has_trial`, the trial is given in Python, and the entrypoint is not used.
    """
    if has_trial and is_command(raw.get("entrypoint")):
        del raw["entrypoint"]
    translation = Translation(variables=keys.take_variables(raw))
    with translation.surroundings():  # The script's name may have a variable in it.
        usage = read_usage(None if has_trial else raw["entrypoint"], home)
        if usage.refusal:  # First, since mending anything else would be in vain.
            raise Problem(("entrypoint",), str(usage.refusal))
        command = entrypoint.Command([]) if has_trial else entrypoint.parse(raw["entrypoint"])
    if usage.is_native and not command.trial:
        raise Problem(
            ("entrypoint",),
            "a script that calls `harness.init()` cannot have Determined's launchers, imports or "
            "checkpoints too. Remove those; `python train.py` runs on every rank",
        )
    translation.has_own_loop = bool(command.argv) and not (command.trial or usage.fits)
    searcher = keys.section(raw, "searcher")
    keys.map_searcher(searcher)
    time = keys.map_time(searcher, translation.has_own_loop)
    translation.time_metric, translation.has_own_unit = time
    storage = keys.map_storage(keys.section(raw, "checkpoint_storage"))
    translation.origin = _take_origin(raw, home, storage)
    ignored = keys.take_ignored(raw)
    translation.ignored = {key: value for key, value in ignored.items() if _READABLE.fullmatch(key)}
    translation.notices = list(_notices(list(ignored), command.launcher_options, home))
    if command.backend == "torch":
        keys.section(raw, "distributed").setdefault("backend", "torch")
    if command.trial:
        raw["entrypoint"] = command.trial
        translation.variables += [f"{name}={value}" for name, value in command.variables.items()]
    elif command.argv and not command.is_module and not (home / command.argv[0]).is_file():
        raise Problem(("entrypoint",), f"{home / command.argv[0]} does not exist")
    elif translation.has_own_loop:
        _settle_own_loop(raw, translation, command, usage)
    elif not has_trial:
        _settle_length_of_fit(searcher, translation, overrides)
    if kept := ", ".join(keys.keep_text_literal(raw)):
        translation.notices += [f"As in Determined, ${{env.NAME}} stays as written in {kept}."]
    return translation


def _settle_length_of_fit(
    searcher: dict[str, Any], translation: Translation, overrides: Sequence[str]
) -> None:
    if any(re.match(r"\s*searcher\.max_length\b", override) for override in overrides):
        translation.length_from = "flag"
        return
    # Determined does not read a bare number either. But ASHA's rungs need a unit.
    is_bare = type(searcher.get("max_length")) is int and searcher.get("name") != "adaptive_asha"
    if is_bare or searcher.get("max_length") is None:
        translation.length_from, searcher["max_length"] = "script", {"batches": 1}


def _settle_own_loop(
    raw: dict[str, Any], translation: Translation, command: entrypoint.Command, usage: Usage
) -> None:
    translation.is_plain = not usage.uses_core
    slots = keys.section(raw, "resources").get("slots_per_trial")
    is_alone = slots not in (None, 0, 1) and not usage.joins_ranks
    starts_workers = usage.starts_workers or command.argv[0].startswith("torch.distributed.")
    translation.runs_once = command.backend is None and (starts_workers or is_alone)
    distributed = keys.section(raw, "distributed")
    if translation.runs_once and distributed.get("hosts"):
        raise Problem(
            ("distributed", "hosts"),
            "a script without a launcher runs on one machine. For several, put "
            "`python3 -m determined.launch.torch_distributed` before it",
        )
    # Such a script may work for hours and give no sign of it.
    distributed.setdefault("timeout", _TWENTY_DAYS)
    searcher, settings = keys.section(raw, "searcher"), keys.section(raw, "optimizations")
    unread = [key for key in ("callbacks", "initial_weights", "optimizers") if raw.get(key)]
    unread += ["searcher.early_stopping"] * bool(searcher.get("early_stopping"))
    defaults = Optimizations().model_dump()  # A run's own config.yaml spells them out.
    unread += [f"optimizations.{key}" for key, x in settings.items() if x != defaults.get(key)]
    if unread:
        translation.notices += [f"Ignored, since the script has its own loop: {', '.join(unread)}."]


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
