"""Calls the parts of a trial what its author calls them."""

import sys
from pathlib import Path
from types import FrameType

from torch import Tensor, nn

from harness.training.script_trial import ScriptTrial
from harness.training.session import Session


class Names:
    """Of parameters, buffers and modules, by the trial's attributes that lead to them."""

    def __init__(self, session: Session) -> None:
        self._session = session
        if isinstance(session.trial, ScriptTrial):
            self._attributes = session.trial.names
        else:
            self._attributes = {id(value): name for name, value in vars(session.trial).items()}
        self._modules = {
            id(module): f"{name} ({type(module).__name__})"
            for prefix, model in self._models()
            for name, module in model.named_modules(prefix=prefix)
        }

    def parameters(self) -> dict[str, Tensor]:
        """All that the harness tracks by now."""
        known = self._attributes | {
            id(parameter): name
            for prefix, model in self._models()
            for name, parameter in model.named_parameters(prefix)
        }
        pairs = self._session.run.engine.named_parameters().items()
        return {known.get(id(parameter), name): parameter for name, parameter in pairs}

    def buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for prefix, model in self._models()
            for name, buffer in model.named_buffers(prefix)
            if buffer.is_floating_point()
        }

    def caller(self) -> str:
        """The library's module, or the user's line, that is running."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            path, package = Path(frame.f_code.co_filename), frame.f_globals.get("__name__", "")
            if package in ("harness.training.loop", "harness.training.validation"):
                break
            if "site-packages" not in path.parts and not package.startswith("harness."):
                return f"{path.name}:{frame.f_lineno}"
            if name := self._modules.get(id(frame.f_locals.get("self"))):
                return name
            frame = frame.f_back
        return "the trial"

    def _models(self) -> list[tuple[str, nn.Module]]:
        return [
            (self._attributes.get(id(model), f"model_{number}"), model)
            for number, model in enumerate(self._session.context.models)
        ]
