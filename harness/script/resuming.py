"""Brings a resumed script back to the place where its checkpoint was taken.

It runs from its first line, and its loops skip to that place. That is exact because a checkpoint
is only ever taken just before a batch is handed out, or after a loop, and is loaded at that same
place: whatever ran again on the way there is overwritten.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from harness import randomness
from harness.errors import UsageError
from harness.runs.checkpoints import Checkpoint
from harness.script.memo import KEY, Memo
from harness.script.variables import UntrackedState
from harness.training.callbacks import Callback
from harness.training.held import HeldState
from harness.training.run_state import RunState
from harness.training.state import SCRIPT_ADVICE

_MOST_GENERATORS = 16  # A script without `epochs` has a loop for each epoch.


class Resumption:
    """Keeps the memo that the next checkpoint gets, and follows that of the last one."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self.memo = Memo()
        self.pending: Memo | None = None
        """The memo of the checkpoint that a resumed script has yet to reach."""
        self.untracked = UntrackedState(run.agreement.tell)

    def read(self, checkpoint: Checkpoint | None) -> None:
        """All ranks call this. Only rank 0 has the checkpoint."""
        stored = self._run.collectives.broadcast_object(Memo.of(checkpoint) if checkpoint else None)
        self.pending = stored
        if stored:
            self.memo.spans, self.memo.notes = stored.spans, stored.notes
            self.memo.generators = stored.generators

    def require_optimizers(self) -> None:
        made = {each.name for each in self._run.engine.optimizers}
        if missing := sorted(self.memo.spans.keys() - made):
            raise UsageError(
                f"the checkpoint's optimizer {missing[0]!r} is missing.{SCRIPT_ADVICE}"
            )

    def arrive(self, held: HeldState) -> None:
        """Once the checkpoint is loaded: freeze what was frozen, and look for lost state."""
        stored, self.pending, run = self.pending, None, self._run
        assert stored
        for name, parameter in run.engine.named_parameters().items():
            if parameter.is_floating_point() and parameter.is_leaf:
                parameter.requires_grad = name not in stored.frozen
        if run.collectives.rank == 0:
            is_in_epoch = run.progress.batches_in_epoch > 0
            self.untracked.at_resume(stored.untracked, held.look(), is_in_epoch)

    def remember(self, held: HeldState) -> dict[str, Any]:
        """The memo as it is stored. Rank 0 calls this."""
        parameters = self._run.engine.named_parameters().items()
        self.memo.frozen = [name for name, each in parameters if not each.requires_grad]
        place = self._run.progress.batches_in_epoch
        self.memo.untracked = self.untracked.at_checkpoint(held.look(), place)
        return self.memo.state_dict()

    def keep_generators(self, key: str, own: dict[str, Any] | None = None) -> None:
        """Code that a resumed script runs again from here draws what it drew the first time.

        `own` is this rank's state, if "here" is a place that the script has already passed.
        """
        collectives = self._run.collectives
        if not self.pending:
            gathered = collectives.gather_object(own or randomness.get_state(collectives.device))
            kept = [each for each in self.memo.generators.items() if each[0] != key]
            self.memo.generators = dict([*kept[1 - _MOST_GENERATORS :], (key, gathered or [])])
        elif states := self.memo.generators.get(key):
            randomness.set_state(states[collectives.rank % len(states)], collectives.device)

    def earlier_validation(self) -> dict[str, Any]:
        """The result of the next of those that came before the checkpoint."""
        assert self.pending
        if not (earlier := self.pending.validations or self.pending.epoch_validations):
            self.refuse_place()
        return earlier.pop(0)

    def refuse_place(self) -> NoReturn:
        assert self.pending
        loop, epoch, _ = self.pending.place
        where = "after" if self.pending.is_after_loop else f"in epoch {epoch} of"
        raise UsageError(
            f"the checkpoint was taken {where} the script's loop number {loop + 1}, but the script "
            "no longer gets there by the same calls of `epochs`, `batches` and `validate`. Change "
            "it back, or start a new run; `initial_weights` keeps these weights."
        )


class MemoKeeper(Callback):
    """Puts the memo into each checkpoint."""

    def __init__(self, remember: Callable[[], dict[str, Any]]) -> None:
        self._remember = remember

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = self._remember()
