"""The weights that a run starts with: loading them, and keeping their digests for exports."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from harness import randomness
from harness.formatting import count
from harness.runs.checkpoints import load_weights
from harness.runs.store.encoding import encode
from harness.runs.store.transfer import Delivery
from harness.runs.trainable import Digests, StateDict, digests_of, left_out_of
from harness.torch_internals import uncompiled_name
from harness.training.run_state import RunState
from harness.training.weights import model_states, receive_models

_OTHER_BASE = (
    "{location} holds only what was trained, and the rest of model {number} is not what it was "
    "trained with: there are other values in {tensors}, such as {name}. Build the model with the "
    "same seed and pretrained weights, or start from an export without --trainable."
)


class InitialWeights:
    """Only rank 0 reads them, so that no file system need be shared."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self.digests: list[Digests] | None = None
        """Of each model, on rank 0. Unknown if an earlier release began the run."""

    def load(self, location: str) -> None:
        """All ranks call this."""
        collectives, models = self._run.collectives, self._run.engine.models
        source = None
        if collectives.rank == 0:
            with randomness.preserved():
                states = load_weights(location, self._run.notify)
            if len(states) == len(models) and any(map(left_out_of, states)):
                states = self._completed(states, models, location)
            source = encode(states, "initial_weights")
        receive_models(models, Delivery(collectives, source), location)

    def record(self) -> None:
        """Take the models as they are now for the run's start, unless that is known already."""
        if self.digests is None and self._run.collectives.rank == 0:
            self.digests = [digests_of(state) for state in model_states(self._run.engine.models)]

    def _completed(
        self, parts: list[StateDict], models: Sequence[nn.Module], location: str
    ) -> list[StateDict]:
        """Fill in what `harness export --trainable` has left out, from the models as built."""
        self.record()  # So this run's export also has what the earlier one trained.
        assert self.digests
        states: list[StateDict] = []
        for number, (part, own) in enumerate(zip(parts, model_states(models), strict=True)):
            left_out, built = left_out_of(part), self.digests[number]
            state = OrderedDict((n, v) for n, v in own.items() if uncompiled_name(n) in left_out)
            state.update(part)
            vars(state).update(vars(own) | vars(part))  # the layers' versions
            states.append(state)
            if others := [name for name, digest in left_out.items() if built.get(name) != digest]:
                found = {"tensors": count(len(others), "tensor"), "name": others[0]}
                self._run.notify(_OTHER_BASE.format(location=location, number=number, **found))
        return states
