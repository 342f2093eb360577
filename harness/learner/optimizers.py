"""A Learner's optimizer: its own, or the experiment file's in the shape that fastai expects."""

from collections.abc import Callable
from typing import Any

from fastai.optimizer import Adam, Lookahead, Optimizer, OptimWrapper
from torch import Tensor

from harness.config import Problem
from harness.optim import ManagedOptimizer, WrappedOptimizer
from harness.training.context import TrialContext
from harness.training.held.hyperparameters import families_in
from harness.training.overriding import overriding
from harness.training.run_state import RunState


class LearnerOptimizers:
    """`reset_opt` makes a new optimizer, which is wrapped as a further one when it first trains."""

    def __init__(self, context: TrialContext, run: RunState, learn: Any) -> None:
        self._context, self._run, self._learn = context, run, learn
        self._from_recipe: Any = None
        self.may_create = True
        if run.config.optimizations.shard_optimizer:
            raise Problem(
                ("optimizations", "shard_optimizer"),
                "a Learner freezes layers through an optimizer that holds them all. Remove this.",
            )

    def take_recipe(self) -> None:
        """Put the experiment file's optimizer, if it has one, in the place of `opt_func`."""
        learn, earlier = self._learn, self._learn.opt
        if not (name := self._recipe()):
            return
        if learn.opt_func is not Adam:
            self._run.notify(f"optimizers.{name} takes the place of the Learner's `opt_func`.")
        wrapped = self._context.build_optimizer(name, self._parameters(name))
        managed = self._run.engine.optimizers[-1]
        is_fastai = isinstance(managed.optimizer, Optimizer | OptimWrapper | Lookahead)
        self._from_recipe = optimizer = wrapped if is_fastai else _Adapter(wrapped, managed)
        rates = [hypers.get("lr") for hypers in optimizer.hypers]
        if "lr" in self._run.config.optimizers[name].args or len(set(rates)) > 1:
            learn.lr = rates if len(set(rates)) > 1 else rates[0]
        learn.create_opt()
        if earlier and earlier.frozen_idx:
            optimizer.frozen_idx = earlier.frozen_idx

    def create(self, create_opt: Callable[[], None]) -> None:
        if not self.may_create:
            return
        if self._from_recipe is None:
            return create_opt()
        self._from_recipe.clear_state()
        with overriding(self._learn, opt_func=lambda *_, **__: self._from_recipe):
            create_opt()

    def wrapped(self) -> Any:
        """What to step. It becomes `learn.opt` too, so that the engine hears of `zero_grad`."""
        learn = self._learn
        if isinstance(learn.opt, OptimWrapper) and isinstance(learn.opt.opt, WrappedOptimizer):
            return learn.opt.opt
        learn.opt = self._context.wrap_optimizer(learn.opt)
        return learn.opt

    def managed(self) -> ManagedOptimizer:
        engine = self._run.engine
        return engine.optimizers[engine.wrapped_optimizers.index(self.wrapped())]

    def _recipe(self) -> str | None:
        """`main` or the only entry, of those that are not built yet."""
        specs, built = self._run.config.optimizers, {o.name for o in self._run.engine.optimizers}
        names = [name for name in specs if name not in built]
        if len(names) > 1 and "main" not in names:
            raise Problem(("optimizers",), "a Learner has one optimizer. Name that one `main`.")
        name = "main" if "main" in names else next(iter(names), None)
        if name and specs[name].schedule:
            raise Problem(
                ("optimizers", name, "schedule"),
                "a Learner sets its optimizer's rates itself. Remove this, and call "
                "`fit_one_cycle` or give the Learner a `ParamScheduler`.",
            )
        return name

    def _parameters(self, name: str) -> Any:
        model, spec = self._learn.model, self._run.config.optimizers[name]
        groups = list(self._learn.splitter(model))
        own_keys = [key for key in ("groups", "no_decay", "layer_decay") if getattr(spec, key)]
        if all(isinstance(each, Tensor) for each in groups):
            return model if own_keys else groups
        if own_keys:
            raise Problem(
                ("optimizers", name, own_keys[0]),
                "the Learner's `splitter` forms the groups that `freeze` and `slice` go by. Remove "
                "this, or set `learn.splitter = trainable_params`.",
            )
        return [list(group) for group in groups]


class _Adapter(OptimWrapper):
    """Gives fastai's methods to a wrapped optimizer of any other kind."""

    def __init__(self, wrapped: WrappedOptimizer, managed: ManagedOptimizer) -> None:
        super().__init__(opt=wrapped)
        self._family = managed.family

    def clear_state(self) -> None:
        for family in families_in(self._family):
            if isinstance(family.optimizer, Optimizer):
                family.optimizer.clear_state()
            elif not getattr(family, "inner", None):
                getattr(family.optimizer, "state", {}).clear()
