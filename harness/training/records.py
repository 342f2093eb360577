"""Writes a session's metrics and checkpoints. All ranks call; rank 0 does the writing.

None of it moves the random generators: they stay equal on all ranks, and training does not depend
on when it was checkpointed.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import torch

from harness import randomness
from harness.errors import HarnessError
from harness.runs import RunFolder
from harness.runs.checkpoints import Checkpoint
from harness.runs.metrics import MetricsLog
from harness.runs.tested import RecordedTest, record_test
from harness.training import state, threads
from harness.training.media import Logged
from harness.training.session import Session


class Records:
    """A run's `metrics.jsonl` and its store of checkpoints."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._folder = RunFolder(session.run.job.folder, session.run.job.start)
        self._is_chief = session.run.collectives.rank == 0
        with randomness.preserved():
            self._store = self._folder.checkpoints(session.run.config) if self._is_chief else None
        self._log: MetricsLog | None = None
        self._tested: dict[int, dict[str, Any]] = {}
        self.checkpoint: str | None = None

    @cached_property
    def resumed_from(self) -> Checkpoint | None:
        """On rank 0, the latest whole checkpoint from before this start."""
        with randomness.preserved():
            return self._store.latest(self._session.run.notify) if self._store else None

    def resume(self) -> None:
        """Continue from the latest whole checkpoint, or start afresh if there is none."""
        session, latest = self._session, self.resumed_from
        self.checkpoint, batches = session.run.collectives.broadcast_object(
            (latest.location, latest.batches) if latest else (None, 0)
        )
        session.run.initial_batch = batches
        session.callbacks.call("on_trial_startup", batches, self.checkpoint)
        if self.checkpoint:
            state.restore(session, latest)
        else:
            session.load_initial_weights()
            session.initial_weights.record()
        if self._is_chief:
            if self._folder.exists() and session.run.cpu_threads:
                self._folder.update(**{threads.RECORDED_AS: session.run.cpu_threads})
            self._log = self._folder.metrics_log(keep_rows=session.run.progress.metric_rows)
            if lost := session.run.progress.metric_rows - self._log.rows_kept:
                session.run.notify(f"{self._log.path} has lost {lost} of its rows.")
                session.run.progress.metric_rows -= lost

    def log(
        self,
        kind: Literal["training", "validation"],
        metrics: dict[str, Any],
        each_batch: Sequence[dict[str, Any]] = (),
    ) -> None:
        session = self._session
        session.run.progress.metric_rows += 1
        if self._log:
            batches = session.run.progress.batches
            self._log.tensorboard = session.run.logs_to_tensorboard
            epoch = session.context.current_train_epoch()
            self._log.append(kind, batches, epoch, metrics, each_batch)
            with randomness.preserved():
                session.callbacks.call("on_metrics", kind, batches, metrics)

    def log_test(self, metrics: dict[str, Any]) -> None:
        """Record a test of the weights as they are now, which need not be in any checkpoint."""
        if self._is_chief:
            self._folder.check_is_own()
            batches = self._session.run.progress.batches
            # A script may test on several sets, one after the other.
            self._tested[batches] = self._tested.get(batches, {}) | metrics
            record_test(self._folder.path, RecordedTest(self._tested[batches], batches, None, []))

    def log_media(self) -> None:
        """Write the images and texts that the ranks have logged since the last time."""
        run = self._session.run
        if run.media.any_rank_has_some():
            rows = self._write_media(run.media.gather())
            run.progress.metric_rows += run.collectives.broadcast_object(rows)

    def save(self, metric: float | None) -> None:
        session, batches = self._session, self._session.run.progress.batches
        session.run.collectives.heartbeat.mark(batches, "checkpoint")
        self.log_media()
        with randomness.preserved(session.context.device):
            parts = state.capture(session)
            if parts and self._store and self._log:
                self._log.sync()
                self._store.wait()  # or the end of the last write would pass for this one's
                session.run.collectives.heartbeat.note_storing(True)
                self.checkpoint = self._store.save(
                    batches, parts, metric=metric, info=self._info(), on_stored=self._note_stored
                )
            self._tell_callbacks_once_stored()

    def note_stop(self, reason: str) -> None:
        if self._is_chief and self._folder.exists():
            self._folder.update(stop_reason=reason)

    def best_checkpoint(self) -> str | None:
        """Waits until everything is stored."""
        best = self._store.best() if self._store else None
        return best[0] if best else None

    def finish(self) -> None:
        """After a failure too, keep rank 0's last images, and a checkpoint that is on its way."""
        with suppress(HarnessError):  # such as the full disk that has ended the run
            self._session.run.media.hand_over(self._write_media)
        if self._store:
            try:
                self._store.wait()
            except HarnessError as error:
                self._session.run.notify(str(error))

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _write_media(self, logged: list[Logged]) -> int:
        """Returns the number of new rows."""
        if not (log := self._log):
            return 0
        log.tensorboard = self._session.run.logs_to_tensorboard
        return sum(log.append_media(each.media, each.epoch, each.content) for each in logged)

    def _note_stored(self, location: str) -> None:
        self._folder.update(checkpoint=location)
        self._session.run.collectives.heartbeat.note_storing(False)

    def _tell_callbacks_once_stored(self) -> None:
        callbacks, collectives = self._session.callbacks, self._session.run.collectives
        hooks = "on_checkpoint_write_end", "on_checkpoint_upload_end"
        if not any(map(callbacks.any_defines, hooks)):
            return
        if self._store:
            self._store.wait()
            callbacks.call("on_checkpoint_write_end", self.checkpoint)
        callbacks.call("on_checkpoint_upload_end", collectives.broadcast_object(self.checkpoint))

    def _info(self) -> dict[str, Any]:
        run = self._session.run
        return {
            "config": run.config.model_dump(mode="json"),
            "project": str(run.job.project),
            "seed": run.job.seed,
            "ranks": run.collectives.size,
            "cpu_threads": torch.get_num_threads(),
            "backend": run.collectives.name,
            "metrics": run.progress.metrics,
        }
