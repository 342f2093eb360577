"""Opens an experiment file as the kind of project that it describes."""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.config import Problem
from harness.config.draft import Draft
from harness.config.draft import Source as Source
from harness.config.fields import is_command
from harness.config.loading import folder_of, read, validated
from harness.config.variables import with_variables
from harness.determined.detection import (
    LITERAL_SECTIONS,
    has_code,
    is_pytorch_trial,
    needs_translation,
    start_of,
)
from harness.errors import UsageError
from harness.experiment.project import Project
from harness.formatting import nearby
from harness.runs.paths import existing_or_expanded
from harness.runs.summary import project_of

Folder = str | os.PathLike[str] | None


def open_project(
    source: Source,
    overrides: Sequence[str] = (),
    *,
    project: Folder = None,
    trial: Callable[..., Any] | None = None,
) -> Project:
    """`project` is the code's folder. A `trial` that is given in Python replaces the entrypoint."""
    folder = project_folder(project)
    if isinstance(source, str | os.PathLike):
        folder = folder or project_of(Path(source))
    draft = with_variables(written := read(source, overrides, folder))
    home = (folder or _home_of(draft, folder_of(source))).resolve()
    is_determined = is_pytorch_trial(trial) if trial else needs_translation(draft.raw, home)
    if is_determined:  # Only now is it known that some sections must keep their `${...}` as text.
        draft = with_variables(written, except_under=LITERAL_SECTIONS)
    translations = []

    def adapt(raw: dict[str, Any]) -> dict[str, Any]:
        # A file that sets PYTHONPATH may have its code anywhere.
        if not (trial or folder or "PYTHONPATH" in str(raw)):
            _check_code_is_in(home, raw.get("entrypoint"))
        if is_determined:
            from harness.determined.translation import translate

            translations.append(translate(raw, home, overrides, has_trial=trial is not None))
        return raw

    experiment = validated(draft, home, adapt)
    if not translations and (trial or not is_command(experiment.config.entrypoint)):
        return Project(experiment)
    if not translations:
        from harness.script.project import ScriptProject

        return ScriptProject(experiment)
    from harness.determined.project import DeterminedProject

    return DeterminedProject(experiment, translations[0])


def project_folder(project: Folder) -> Path | None:
    if project is None:
        return None
    if not (folder := Path(existing_or_expanded(project))).is_dir():
        raise UsageError(f"The project {project} is not a folder. Name the one that has its code.")
    return folder.resolve()


def _home_of(draft: Draft, own: Path) -> Path:
    """The file's own folder, unless the code is only beside the base that names it."""
    start, line = start_of(draft.raw.get("entrypoint")), draft.places.lines.get(("entrypoint",))
    if not (start and line) or has_code(start, own):
        return own
    return base if has_code(start, base := Path(line.file).parent) else own


def _check_code_is_in(home: Path, entrypoint: Any) -> None:
    """Without the code, not even the kind of project is known, so this comes before all else."""
    if not (start := start_of(entrypoint)) or has_code(start, home):
        return
    for folder in Path.cwd(), *home.parents[:3]:
        if has_code(start, folder):
            raise Problem(
                ("entrypoint",),
                f"{start} is not in {nearby(home)}, but in {folder}. If that is the project, add "
                f"--project {shlex.quote(nearby(folder))}",
            )
