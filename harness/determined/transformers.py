"""`determined.transformers`: joins Hugging Face's `Trainer` to the Core API.

The `Trainer` stops at its next log, or at its next step if logs are over 100 steps apart. Every
evaluation set is reported. In a search, `output_dir` becomes `output_dir/trial-N`.
"""

import json
import os
import re
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from harness.determined import core
from harness.determined.cluster import get_cluster_info
from harness.determined.errors import Unsupported
from harness.errors import HarnessError, UsageError

__all__ = ["DetCallback"]

_EVENTS = re.compile(r"runs/[^/]+/events\.out\.")  # TensorBoard's, and not the harness's runs
_TIMINGS = ("_runtime", "_per_second", "_compilation_time")
_LONGEST_WAIT_TO_STOP = 100
"""Steps. Where the `Trainer` logs more often, it stops at a log, so that no mean loss is split."""


class DetCallback(TrainerCallback):
    """Reports the `Trainer`'s logs, stores what it saves, and stops it when the trial must end.

    It sets `args.resume_from_checkpoint`, which the script passes on to `Trainer.train`.
    """

    def __init__(
        self,
        core_context: core.Context,
        args: TrainingArguments,
        filter_metrics: list[str] | None = None,
        user_data: dict[str, Any] | None = None,
    ) -> None:
        if (info := get_cluster_info()) is None:
            raise UsageError("DetCallback needs an experiment file: start it with `harness run`.")
        if args.deepspeed:
            raise Unsupported("DeepSpeed (TrainingArguments.deepspeed)")
        self.core_context, self.info, self.user_data = core_context, info, user_data
        searcher = info.trial._config["searcher"]  # noqa: SLF001
        self.searcher_metric, self.time_metric = searcher["metric"], searcher.get("time_metric")
        needed = filter(None, [self.searcher_metric, self.time_metric])
        self.filter_metrics = filter_metrics and [*filter_metrics, *needed]
        # Determined's users set these two, despite the underscore.
        self._force_final_save = self._force_final_evaluate = True
        self._trained_at = self._evaluated_at = self._saved_at = -1
        self._evaluated: set[str] = set()
        self._resumed_at = 0
        self._is_training = False
        self._before_extra_step: Any = None
        _check_length(searcher, args)
        _check_ranks(core_context.distributed, args)
        if searcher["name"] != "single":  # On a cluster, each trial has a container to itself.
            args.output_dir = os.path.join(str(args.output_dir), f"trial-{info.trial.trial_id}")
        self.load_last_checkpoint(args)

    def load_last_checkpoint(self, args: TrainingArguments) -> None:
        latest, checkpoints = self.info.latest_checkpoint, self.core_context.checkpoint
        if latest is None:
            return
        if getattr(args, "overwrite_output_dir", False):
            self.core_context.alert("overwrite_output_dir is set, so training starts over.")
            return
        checkpoints.download(latest, str(args.output_dir))
        # The folder may have later ones: of another run, or one that a crash has cut short.
        ranks = self.core_context.distributed
        metadata = ranks.broadcast({} if ranks.rank else checkpoints.get_metadata(latest))
        self._resumed_at = self._saved_at = self._trained_at = metadata["steps_completed"]
        folder = os.path.join(str(args.output_dir), f"checkpoint-{self._resumed_at}")
        args.resume_from_checkpoint = folder

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._is_training = True
        # On a cluster the folder starts empty, so scripts go on from whatever they find in it.
        found = os.path.join(str(args.output_dir), f"checkpoint-{state.global_step}")
        is_asked_for = args.resume_from_checkpoint and not self._resumed_at
        is_foreign = state.global_step not in (0, self._saved_at) and os.path.isdir(found)
        if is_foreign and not is_asked_for:
            raise UsageError(
                f"The Trainer has resumed from {found}, which this trial has not stored. "
                f"Remove {args.output_dir}, or give the Trainer another output_dir."
            )
        if self._resumed_at and not state.global_step:
            self._saved_at = self._trained_at = -1
            self.core_context.alert(
                f"The trial has a checkpoint at step {self._resumed_at}, but training starts over. "
                "Call `trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)`."
            )

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **rest: Any
    ) -> None:
        """Resumed after its last step, a `Trainer` takes one more. That must change nothing."""
        if state.global_step >= state.max_steps:
            buffers = [(each, each.clone()) for each in rest["model"].buffers()]
            self._before_extra_step = state.epoch, buffers

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **rest: Any
    ) -> None:
        if self._before_extra_step:
            rest["model"].zero_grad(set_to_none=True)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._before_extra_step:
            (state.epoch, buffers), self._before_extra_step = self._before_extra_step, None
            for buffer, before in buffers:
                buffer.copy_(before)
            state.global_step -= 1
            control.should_log = control.should_evaluate = control.should_save = False
        self._check_last_evaluation()
        if args.logging_strategy != "steps" or state.logging_steps > _LONGEST_WAIT_TO_STOP:
            self._stop_if_asked(state, control)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        step, logs = state.global_step, logs or {}
        metrics = {name: value for name, value in logs.items() if self._is_reported(name)}
        group = None
        if any(name.startswith("eval_") for name in logs):
            # Each of several evaluation sets has a log, and a script may evaluate once more.
            earlier = self._evaluated if step == self._evaluated_at else set()
            metrics = {name: value for name, value in metrics.items() if name not in earlier}
            group = "validation" if metrics else None
            self._evaluated_at, self._evaluated = step, earlier | metrics.keys()
        elif not any(name.startswith("test_") for name in logs) and step != self._trained_at:
            group, self._trained_at = "training", step
        if group and state.is_world_process_zero:
            time = {"batches": step, "epochs": state.epoch or 0.0}
            self.core_context.train.report_metrics(group, step, time | metrics)
        self._stop_if_asked(state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """The last chance to have the `Trainer` evaluate and save."""
        step = state.global_step
        if not (control.should_training_stop or step >= state.max_steps):
            return
        is_preempted = self._stop_if_asked(state, control)
        if step > self._evaluated_at and self._force_final_evaluate and not is_preempted:
            control.should_evaluate = True
        if step > self._saved_at and self._force_final_save:
            control.should_save = True

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if (step := state.global_step) == self._saved_at:
            return
        self._saved_at, folder = step, f"checkpoint-{step}/"
        path = os.path.join(str(args.output_dir), folder)
        if not any(self.core_context.distributed.allgather(os.path.isdir(path))):
            raise HarnessError(
                f"{path} was removed before it could be stored. `save_total_limit` does that if "
                f"another run has left later checkpoints in {args.output_dir}: remove those."
            )
        if self.user_data is not None and state.is_world_process_zero:
            with open(os.path.join(path, "my_data.json"), "w") as file:
                json.dump(self.user_data, file)
        self.core_context.checkpoint.upload(
            args.output_dir,
            {"steps_completed": step, "trial_id": self.info.trial.trial_id},
            shard=True,
            selector=lambda name: name.startswith(folder) or bool(_EVENTS.match(name)),
        )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._is_training = False
        self._check_last_evaluation()

    def _is_reported(self, name: str) -> bool:
        is_wanted = not self.filter_metrics or any(part in name for part in self.filter_metrics)
        return is_wanted and name != "epoch" and not name.endswith(_TIMINGS)

    def _stop_if_asked(self, state: TrainerState, control: TrainerControl) -> bool:
        """At its last step the run is as good as complete, and must not be left to be resumed."""
        has_more = self._is_training and state.global_step < state.max_steps
        if not (has_more and self.core_context.preempt.should_preempt()):
            return False
        control.should_training_stop = True
        control.should_save |= state.global_step > self._saved_at
        return True

    def _check_last_evaluation(self) -> None:
        if self._evaluated_at >= 0 and self.searcher_metric not in self._evaluated:
            raise HarnessError(
                f"searcher.metric is {self.searcher_metric!r}, but the Trainer's evaluation gave "
                f"{', '.join(sorted(self._evaluated)) or 'nothing'}."
            )


def _check_length(searcher: dict[str, Any], args: TrainingArguments) -> None:
    """ASHA's rungs would be wrong, or the run would claim a length that it does not have."""
    length = searcher.get("max_length")
    if searcher.get("time_metric", "batches") not in ("batches", "epochs") or length is None:
        return
    own = {"batches": args.max_steps} if args.max_steps > 0 else {"epochs": args.num_train_epochs}
    if length != own:
        [(unit, amount)] = own.items()
        [(given_unit, given)] = length.items()
        setting = f"`max_length: {{{unit}: {amount:.12g}}}`"
        if "max_time" in searcher:
            setting = f"`time_metric: {unit}` and `max_time: {amount:.12g}`, and no max_length"
        raise UsageError(
            f"The searcher's length is {given} {given_unit}, but the TrainingArguments say "
            f"{amount:.12g} {unit}. Make them agree, as with {setting}."
        )


def _check_ranks(ranks: core.DistributedContext, args: TrainingArguments) -> None:
    if args.world_size != ranks.size:
        raise UsageError(
            f"The trial has {ranks.size} ranks, but the Trainer sees {args.world_size}, so each "
            "would train a model of its own. Without GPUs, pass `use_cpu=True` or "
            '`ddp_backend="gloo"` to the TrainingArguments.'
        )
