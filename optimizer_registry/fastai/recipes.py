"""What the registry knows about each of fastai's factories."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from inspect import Parameter
from typing import Any

from fastai import optimizer as fastai
from torch import Tensor

from optimizer_registry.errors import RecipeError, under
from optimizer_registry.fastai import callbacks
from optimizer_registry.fastai.stepping import GroupedOptimizer
from optimizer_registry.recipes import Args, Recipe
from optimizer_registry.signatures import Signature, check_names, check_required, check_values

_STRUCTURAL = ("decouple_wd", "clip", "k", "alpha", "foreach")
"""Arguments that shape the optimizer, and so cannot vary by group or in time."""


class FunctionRecipe(Recipe):
    """Adam, SGD and the other functions that put a chain of callbacks together."""

    built_in = True
    follows_learner = True

    @cached_property
    def signature(self) -> Signature:
        signature = Signature(self.factory)
        signature.named["foreach"] = Parameter("foreach", Parameter.KEYWORD_ONLY, default=True)
        signature.open = self.factory is fastai.Optimizer
        return signature

    def hypers(self, args: Args) -> Collection[str]:
        named = self.signature.named
        # Built with mom=0, these have no callback that would read a later value.
        optional_momentum = self.factory in (fastai.SGD, fastai.RMSProp, fastai.Larc)
        unread = ["mom"] if optional_momentum and not args.get("mom", named["mom"].default) else []
        return [name for name in named if name not in (*_STRUCTURAL, *unread)]

    def create(self, first: tuple[Any, ...], args: Args, tensors: Sequence[Tensor]) -> Any:
        own = {name: value for name, value in args.items() if name != "foreach"}
        optimizer = self.factory(*first, **own)
        if self.factory is fastai.RMSProp and "eps" in own:
            optimizer.set_hyper("eps", own["eps"])  # fastai accepts it and drops it.
        stepper = optimizer.opt if isinstance(optimizer, fastai.Lookahead) else optimizer
        if args.get("foreach", True):
            stepper.__class__ = GroupedOptimizer
        return optimizer


class ChainRecipe(FunctionRecipe):
    """Optimizer(params, cbs, **hypers)."""

    def prepare(self, args: Args) -> dict[str, Any]:
        check_required(self.name, ["cbs"], args)
        with under("cbs"):
            chain = callbacks.parse(args["cbs"])
        callbacks.check_chain(chain, [name for name in args if name not in ("cbs", "foreach")])
        check_values(args, self.signature.named)
        return {**callbacks.default_hypers(chain), **args, "cbs": chain}

    def hypers(self, args: Args) -> Collection[str]:
        return [name for name in args if name not in ("cbs", "foreach")]


class OptimWrapperRecipe(Recipe):
    """OptimWrapper(params, opt, **args), where the arguments are the torch optimizer's."""

    built_in = True
    factory_arg = "opt"

    def prepare(self, args: Args) -> dict[str, Any]:
        check_required(self.name, ["opt"], args)
        prepared = self.with_tuples(args)
        passed_on = {k: v for k, v in prepared.items() if k not in self.signature.named}
        if callable(factory := prepared["opt"]):
            inner = Signature(factory)
            name = getattr(
                factory.func if isinstance(factory, partial) else factory, "__name__", ""
            )
            check_names(name or "opt", passed_on, inner.named, open=inner.open)
            check_values(passed_on, inner.named)
        elif not hasattr(factory, "recipe"):
            raise RecipeError(f"expected a recipe such as torch.AdamW, got {factory!r}", ("opt",))
        elif passed_on:
            raise RecipeError("move this into the args of 'opt'", (min(passed_on),))
        return prepared


class LookaheadRecipe(Recipe):
    """Lookahead(opt, k, alpha), around a nested fastai recipe."""

    built_in = True
    wraps = True

    def create(self, first: tuple[Any, ...], args: Args, tensors: Sequence[Tensor]) -> Any:
        if not isinstance(first[0], fastai.Optimizer | fastai.OptimWrapper):
            raise ValueError("'opt' is no fastai optimizer; for others, use wrappers: [lookahead]")
        return super().create(first, args, tensors)


def recipe_for(name: str, factory: Callable[..., Any]) -> Recipe:
    kinds: dict[Any, type[Recipe]] = {
        fastai.Optimizer: ChainRecipe,
        fastai.OptimWrapper: OptimWrapperRecipe,
        fastai.Lookahead: LookaheadRecipe,
    }
    return kinds.get(factory, FunctionRecipe)(name, factory, "lists")
