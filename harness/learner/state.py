"""What a checkpoint keeps of a Learner, beside the weights and the optimizer."""

from typing import Any

import torch
from fastai.callback.progress import ProgressCallback
from fastai.learner import Recorder
from fastcore.foundation import L

from harness import randomness
from harness.training.data.from_fastai import (
    columns_of,
    load_order_state,
    order_state,
    require_columns,
)
from harness.training.held.changes import Baseline
from harness.training.held.walk import Walk
from optimizer_registry.families.state import plain

State = dict[str, Any]

_ARGUMENTS = "n_epoch", "lr", "wd"  # The script gives these again.


class LearnerState:
    """Its counters, its loaders' generators, and what has changed in its callbacks and its loss.

    Callbacks are known by the order in which `fit` first met them.
    """

    def __init__(self, learn: Any) -> None:
        self._learn = learn
        self._held: dict[str, tuple[Any, Baseline]] = {}

    def meet_callbacks(self) -> None:
        """Before they run, so that all that they change is seen."""
        learn, known = self._learn, {id(each) for each, _ in self._held.values()}
        has_own_state = Recorder, ProgressCallback
        found = [learn.loss_func, *(cb for cb in learn.cbs if not isinstance(cb, has_own_state))]
        if getattr(vars(learn).get("recorder"), "train_metrics", False):
            found += learn.metrics
        for each in found:
            if id(each) not in known:
                name = f"callbacks[{len(self._held)}:{type(each).__name__}]"
                self._held[name] = each, Baseline(self._walk(name, each))

    def state_dict(self) -> State:
        learn, held = self._learn, {}
        for name, (each, baseline) in self._held.items():
            entries, lost = baseline.changes(self._walk(name, each, baseline.walk))
            entries.pop(f"{name}.learn", None)
            # A trial's flag is dropped along with a new object, but `before_fit` makes that again.
            flags = {
                key: value
                for key, value in getattr(each, "__dict__", {}).items()
                if isinstance(value, bool) and lost.pop(f"{name}.{key}", "")
            }
            held[name] = {"values": entries, "flags": flags, "lost": lost}
        numbers = {name: each for name, each in vars(learn).items() if type(each) in (int, float)}
        scaler = vars(learn).get("scaler")
        return {
            "numbers": {name: each for name, each in numbers.items() if name not in _ARGUMENTS},
            "orders": [order_state(loader) for loader in learn.dls.loaders],
            "columns": columns_of(learn.dls.train),
            "scaler": scaler and scaler.state_dict(),
            "held": held,
        }

    def load_state_dict(self, state: State) -> list[str]:
        """Returns the names of what the user's own callbacks have lost."""
        learn, missing = self._learn, []
        require_columns(learn.dls.train, state["columns"])
        vars(learn).update(state["numbers"])
        for loader, order in zip(learn.dls.loaders, state["orders"], strict=False):
            load_order_state(loader, order)
        if state["scaler"] and vars(learn).get("scaler"):
            learn.scaler.load_state_dict(state["scaler"])
        for name, stored in state["held"].items():
            if name not in self._held:
                missing += [name] if stored["values"] else []
                continue
            each, baseline = self._held[name]
            lost = baseline.restore(stored["values"], self._walk(name, each, baseline.walk))
            for key, value in stored["flags"].items():
                setattr(each, key, value)
            slots = self._walk(name, each, baseline.walk).slots
            for slot, digest in stored["lost"].items():
                lost += [] if slot in slots and slots[slot].summary.digest == digest else [slot]
            # fastai's own make the rest again, for each fit or each batch.
            missing += [] if type(each).__module__.startswith("fastai.") else lost
        return [name.partition(":")[2].replace("]", "", 1) for name in dict.fromkeys(missing)]

    def _walk(self, name: str, root: Any, earlier: Walk | None = None) -> Walk:
        learn = self._learn
        parts = {"learn": learn, "dls": learn.dls, "opt": learn.opt, "loss": learn.loss_func}
        parts |= {f"dls[{number}]": each for number, each in enumerate(learn.dls.loaders)}
        parts |= {f"learn.{each.name}": each for each in learn.cbs}
        parts |= dict(learn.model.named_modules(prefix="model"))
        parts |= learn.model.state_dict(prefix="model.", keep_vars=True)
        others = {n: part for n, part in parts.items() if part is not None and part is not root}
        with randomness.preserved():
            return Walk({name: root}, others, earlier)


def history_of(learn: Any) -> State:
    """What the Recorder has of the current fit. `lr_find` works its answer out from this."""
    if not hasattr(recorder := vars(learn).get("recorder"), "values"):
        return {}
    smooth, losses = recorder.smooth_loss, [_plain_tensor(each) for each in recorder.losses]
    lists = ("metric_names", "lrs", "iters", "values", "hps")
    return {
        "lists": {name: plain(each) for name, each in vars(recorder).items() if name in lists},
        "losses": torch.stack(losses) if losses else [],
        "smooth_loss": (smooth.count, _plain_tensor(smooth.val)),
    }


def load_history(learn: Any, history: State) -> None:
    if not history:
        return
    recorder = learn.recorder
    vars(recorder).update(plain(history["lists"]), losses=list(history["losses"]))
    recorder.metric_names = L(recorder.metric_names)
    recorder.values = [L(row) for row in recorder.values]
    recorder.smooth_loss.count, recorder.smooth_loss.val = history["smooth_loss"]
    if recorder.losses:
        learn.smooth_loss = recorder.losses[-1]
    if recorder.values:
        learn.final_record = recorder.values[-1]


def _plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)
