"""Replaces `${env.NAME}` by the value that the variable has as the file is read."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from harness.config import scalars
from harness.config.document import MAX_BYTES, Quoted
from harness.config.draft import Draft
from harness.config.problems import Problem, shown
from harness.config.references import escaped
from optimizer_registry.errors import KeyPath, suggestion

# An escaped opening matches too, so that it is passed over. `references` removes the escape.
_VARIABLE = re.compile(r"\$\$\{|\$\{env\.(?P<inside>[^{}]*)(?P<closed>\})?")
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SECRET_NAME = re.compile(
    r"((^|_)(TOKEN|SECRET|(API|ACCESS|SECRET|PRIVATE)_?KEY)|PASSWORD|PASSWD)$", re.IGNORECASE
)
_PASSWORD_IN_URL = re.compile(r"://[^/@:\s]*:[^/@\s]+@")


def with_variables(draft: Draft, except_under: Collection[str] = ()) -> Draft:
    """A copy with the values in place, and a fault for each variable that cannot be used."""
    copy = replace(draft, places=replace(draft.places, variables={}), faults=list(draft.faults))
    copy.raw = _Expansion(copy, except_under).apply(draft.raw, ())
    return copy


class _Expansion:
    """One pass over a draft."""

    def __init__(self, draft: Draft, except_under: Collection[str]) -> None:
        self._draft, self._except_under = draft, except_under
        self._room = MAX_BYTES

    def apply(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, dict):
            return {key: self.apply(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.apply(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, str) or "${env." not in value:
            return value
        if path[0] in self._except_under:
            return str(value)
        try:
            text = _VARIABLE.sub(lambda found: self._value_of(found, path), str(value))
        except Problem as problem:
            self._draft.note(problem)
            self._draft.lacks_values = True
            return str(value)
        is_whole = _VARIABLE.fullmatch(value) and not isinstance(value, Quoted)
        return scalars.meaning(text) if is_whole else text

    def _value_of(self, found: re.Match[str], path: KeyPath) -> str:
        if found["inside"] is None:
            return found[0]
        name, has_default, default = found["inside"].partition(":-")
        if not (found["closed"] and _NAME.fullmatch(name)):
            message = "expected ${env.NAME} or ${env.NAME:-default}"
            raise Problem(
                path, f"{message}, not {shown(found[0])}; for the text itself, write $${{"
            )
        value = os.environ.get(name, "")
        if _SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value):
            raise Problem(
                path,
                f"{name} looks like a secret, and every value in this file is stored with the run. "
                f"Ranks inherit the environment, so read os.environ[{name!r}] in your code. If it "
                "is no secret, give the variable another name",
            )
        # An empty one counts as unset, or ${env.SCRATCH}/runs would become /runs.
        if not (value or has_default):
            state = "empty" if name in os.environ else "not set"
            cases = [each for each in os.environ if each != name and each.upper() == name.upper()]
            remedy = f"; export it, or give a default, as in ${{env.{name}:-VALUE}}"
            hint = suggestion(name, cases, None) or remedy
            raise Problem(path, f"the environment variable {name} is {state}{hint}")
        self._room -= len(value)
        if self._room < 0:
            self._draft.note(Problem(path, "variables add more than 1 MB to the file"))
            raise self._draft.error()
        self._draft.places.variables[path] = name
        return escaped(value) if value else default
