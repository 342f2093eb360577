"""The ranks' part of a prediction: one pass over the data, whose outputs rank 0 sends on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from harness.collectives import Collectives
from harness.errors import HarnessError, UsageError
from harness.formatting import count
from harness.job import Job
from harness.prediction.order import in_order
from harness.prediction.outputs import Output, portable
from harness.runs.checkpoints import Checkpoint
from harness.training.callbacks import overrides
from harness.training.data.batches import length_of
from harness.training.data.loader import DataLoader
from harness.training.offline import trained_session
from harness.training.own_split import whole_loader
from harness.training.session import Session
from harness.training.share_calls import ShareCalls
from harness.training.trial import Trial
from harness.training.validation import Validation

_Placed = tuple[tuple[int, int], Output]
"""With its batch's number, and its place in that batch."""

_METHODS = "build_prediction_data_loader", "predict_batch"
_LEFT_OUT = (
    "the loader has left out {missing} of the data set's {total:,}, so later rows are not at their "
    "samples' positions. Return each sample's id from `predict_batch`."
)


@dataclass(frozen=True)
class Predicted:
    """The event that brings the next outputs, in the data's order."""

    outputs: list[Output]


def predict(
    job: Job, checkpoint: Checkpoint, collectives: Collectives, send: Callable[[Any], Any]
) -> None:
    """`send` waits while its receiver is behind, so outputs pile up nowhere."""
    with trained_session(job, checkpoint, collectives, send) as session:
        loader, samples = _loader_of(session), 0
        # Ranks take turns at pieces. Meeting after each batch would have some wait for their turn.
        batches_at_once = collectives.size if session.run.cuttings else 1
        with Validation(session).evaluating(switch_weights=False):
            batches = _own_outputs(session, loader)
            while own := list(islice(batches, batches_at_once)):
                if by_rank := collectives.gather_object(list(chain(*own))):
                    outputs = [output for _, output in sorted(chain(*by_rank), key=lambda x: x[0])]
                    samples += sum(output.samples for output in outputs)
                    send(Predicted(outputs))
        session.run.agreement.poll()  # for what other ranks have to tell
        if missing := max((_samples_in(loader) or 0) - samples, 0):
            found = {"missing": count(missing, "sample"), "total": samples + missing}
            session.run.notify(_LEFT_OUT.format(**found))


def _loader_of(session: Session) -> Any:
    trial, run = session.trial, session.run
    if lacking := [f"`{name}`" for name in _METHODS if not overrides(trial, Trial, name)]:
        raise UsageError(
            f"To predict, define {' and '.join(lacking)} in the trial. The run need not be "
            "trained again."
        )
    loader = whole_loader(trial.build_prediction_data_loader, run)
    if isinstance(loader, Mapping):
        raise UsageError(
            f"`build_prediction_data_loader` returned a dict of {list(loader)}, but a prediction "
            "takes one loader. Return one, and choose it by a key of `data` that you give to --set."
        )
    return in_order(loader, run.collectives.size, run.notify)


def _own_outputs(session: Session, loader: Any) -> Iterator[list[_Placed]]:
    """Of each batch: none if this rank has no sample of it, and several if it has pieces."""
    run, calls = session.run, ShareCalls(session)
    outputs: list[Output] = []

    def call(batch: Any) -> dict[str, Any]:
        returned = session.trial.predict_batch(batch)
        if run.samples:
            outputs.append(Output(portable(returned), run.samples))
        return {}

    for index, share in enumerate(session.feed(loader, "validation").epoch(0)):
        run.collectives.heartbeat.mark(index, "predict_batch")
        if run.collectives.heartbeat.stop_requested:
            raise HarnessError("The prediction was interrupted, and nothing has been written.")
        yield [((index, each.start), outputs.pop()) for each in calls.on(share, index, call)]
    calls.end()


def _samples_in(loader: Any) -> int | None:
    """If the loader is meant to give each sample of a data set that can be indexed."""
    if not isinstance(loader, DataLoader) or loader.sharded or loader.batch_size is None:
        return None
    is_indexed = hasattr(type(loader.dataset), "__getitem__") and loader.batch_sampler is None
    return length_of(loader.sampler or loader.dataset) if is_indexed else None
