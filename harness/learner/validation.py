"""A fit's validation, which the Learner runs and its Recorder measures."""

from collections.abc import Callable
from typing import Any

from harness import randomness
from harness.training.session import Session
from harness.training.validation import Validation


class LearnerValidation(Validation):
    """Stands in for the loop's own during one pass."""

    def __init__(self, session: Session, learn: Any, run_with_events: Callable[[], None]) -> None:
        super().__init__(session)
        self._learn, self._run_with_events = learn, run_with_events

    def run(self, switch_weights: bool = True) -> dict[str, Any]:
        device = self._run.collectives.device
        with self.evaluating(switch_weights):
            self._run_with_events()
            generators = randomness.get_state(device)
        # Unlike a trial's, it moves the generators and leaves the model in evaluation mode.
        randomness.set_state(generators, device)
        self._learn.model.eval()
        return self._metrics()

    def _metrics(self) -> dict[str, Any]:
        """By the Recorder's names, but for `valid_loss` if the searcher looks for `loss`."""
        recorder = vars(self._learn).get("recorder")
        if not recorder or recorder.cancel_valid or not recorder.valid_metrics:
            return {}
        count = len(self._learn.metrics) + 1
        names = recorder.metric_names[: -1 if recorder.add_time else None][-count:]
        found = dict(zip(names, recorder.log[-count:], strict=True))
        found = {name: value for name, value in found.items() if value is not None}
        if self._run.config.searcher.metric == "loss" and "valid_loss" in found:
            found = {"loss": found.pop("valid_loss")} | found
        return found
