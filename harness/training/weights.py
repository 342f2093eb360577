"""Models' state dicts, on their way into and out of checkpoints."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness.errors import UsageError
from harness.optim import Engine
from harness.torch_internals import renamed_like


def model_states(models: Sequence[nn.Module]) -> list[dict[str, Any]]:
    states = [model.state_dict() for model in models]
    for state in states:
        for name in [name for name, value in state.items() if is_lazy(value)]:
            del state[name]  # a lazy module that has never run has no weights yet
    return states


def load_models(
    models: Sequence[nn.Module], states: Sequence[dict[str, Any]], source: str, advice: str = ""
) -> None:
    if len(models) != len(states):
        raise UsageError(
            f"{source} has {len(states)} models, but the trial wraps {len(models)}.{advice}"
        )
    for number, (model, stored) in enumerate(zip(models, states, strict=True)):
        state = renamed_like(stored, model)
        lazy = {name: value for name, value in model.state_dict().items() if is_lazy(value)}
        for name, value in lazy.items():
            state.setdefault(name, value)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise UsageError(f"{source} does not fit model {number}: {error}{advice}") from None


def load_loose_parameters(engine: Engine, values: dict[str, Tensor]) -> None:
    engine.track_parameters()
    for name, parameter in engine.loose_parameters().items():
        parameter.data.copy_(values.get(name, parameter.data))
