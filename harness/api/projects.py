"""Opens an experiment file as the kind of project that it describes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config import load
from harness.determined.detection import needs_translation
from harness.experiment.project import Project
from harness.runs.summary import project_of

Source = str | os.PathLike[str] | Mapping[str, Any]


def open_project(source: Source, overrides: Sequence[str] = (), *, native: bool = False) -> Project:
    """`native` is for a trial that is given in Python, whatever the entrypoint says."""
    if isinstance(source, Mapping):
        folder, home = None, Path.cwd()
    else:
        folder = project_of(Path(source))
        home = (folder or Path(source).parent).resolve()
    translations = []

    def adapt(raw: dict[str, Any]) -> dict[str, Any]:
        if not native and needs_translation(raw, home):
            from harness.determined.translation import translate

            translations.append(translate(raw, home, overrides))
        return raw

    experiment = load(source, overrides, project=folder, adapt=adapt)
    if not translations:
        return Project(experiment)
    from harness.determined.project import DeterminedProject

    return DeterminedProject(experiment, translations[0])
