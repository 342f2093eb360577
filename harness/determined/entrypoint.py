"""Reads an entrypoint that may have Determined's launchers before its script or trial."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from harness.config.fields import is_command
from harness.determined.errors import Unsupported
from harness.script.command import ScriptCommand, entrypoint_problem

# Determined's launchers, and the back end that each stands for.
_LAUNCHERS = {"determined.launch.horovod": "auto", "determined.launch.torch_distributed": "torch"}
_OTHER_LAUNCHERS = {"deepspeed": "DeepSpeed", "tensorflow": "Keras"}
_OTHER_LAUNCHER = re.compile(rf"determined\.launch\.({'|'.join(_OTHER_LAUNCHERS)})\b")


@dataclass
class Command(ScriptCommand):
    """A script, and what the launchers that stood before it ask for."""

    trial: str | None = None
    """`module:Class`, if the command only names a trial."""
    backend: str | None = None
    """That of its launcher, if it has one."""
    launcher_options: list[str] = field(default_factory=list)


def parse(entrypoint: str | list[str]) -> Command:
    if not is_command(entrypoint):
        return Command([], trial=str(entrypoint))
    if found := _OTHER_LAUNCHER.search(str(entrypoint)):
        raise entrypoint_problem(str(Unsupported(f"{_OTHER_LAUNCHERS[found[1]]}: {found[0]}")))
    if re.search(r"--deepspeed\b", str(entrypoint)):
        raise entrypoint_problem(str(Unsupported("DeepSpeed: --deepspeed")))
    if isinstance(entrypoint, str):
        entrypoint = re.sub(r"^\s*torchrun\b", "python -m torch.distributed.run", entrypoint)
    command = Command([])
    while True:
        script = ScriptCommand.parse(entrypoint)
        command.argv, command.is_module = script.argv, script.is_module
        command.variables |= script.variables
        module, *words = command.argv
        if not (command.is_module and module.startswith("determined.")):
            return command
        if module == "determined.exec.harness" and words:
            command.trial = words[-1]
            return command
        if module not in _LAUNCHERS:
            raise entrypoint_problem(
                f"{module} is not supported, only {' and '.join(_LAUNCHERS)} are"
            )
        command.backend = _LAUNCHERS[module]
        entrypoint = _after_launcher_options(words, command)
        if trial := re.fullmatch(r"--trial[= ](\S+)", " ".join(entrypoint)):
            command.trial = trial[1]
            return command


def _after_launcher_options(words: list[str], command: Command) -> list[str]:
    if "--" in words and words[0].startswith("-") and words[0] != "--autohorovod":
        end = words.index("--")
        command.launcher_options, words = words[:end], words[end + 1 :]
    return words[1:] if words[:1] == ["--autohorovod"] else words
