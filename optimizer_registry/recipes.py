"""A recipe: a named factory of optimizers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from optimizer_registry.signatures import Signature, check_names, check_required, check_values
from optimizer_registry.spec import Takes

Args = Mapping[str, Any]


@dataclass(frozen=True)
class Recipe:
    """A factory, and what is known about it. Subclasses know more about torch's and fastai's."""

    name: str
    factory: Callable[..., Any]
    takes: Takes = "parameters"
    couples_parameters: bool = False

    built_in: ClassVar[bool] = False
    wraps: ClassVar[bool] = False
    """Whether its first argument must be a built optimizer."""
    factory_arg: ClassVar[str | None] = None
    """An argument in which a recipe's name stands for that recipe's factory."""
    follows_learner: ClassVar[bool] = False
    """Whether norms and biases are those that fastai's Learner finds, flagged as it flags them."""

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.factory)

    @property
    def summary(self) -> str:
        """The first sentence of the factory's documentation."""
        paragraph = inspect.cleandoc(self.factory.__doc__ or "").split("\n\n")[0]
        return " ".join(paragraph.split()).split(". ")[0].rstrip(".")

    def prepare(self, args: Args) -> dict[str, Any]:
        """The factory's keyword arguments for `args`, or a RecipeError at the key at fault."""
        known = self.signature.named
        # With a factory among the arguments, the others are likely to be meant for it.
        if not (self.signature.open and any(map(callable, args.values()))):
            check_names(self.name, args, known, open=self.signature.open)
        check_required(self.name, self.signature.required, args)
        if self.built_in:
            check_values(args, known)
        return self.with_tuples(args)

    def with_tuples(self, args: Args) -> dict[str, Any]:
        """YAML has only lists, and some optimizers insist on a tuple of betas."""
        named = self.signature.named
        return {
            name: tuple(value)
            if isinstance(value, list)
            and (name == "betas" or (name in named and isinstance(named[name].default, tuple)))
            else value
            for name, value in args.items()
        }

    def hypers(self, args: Args) -> Collection[str] | None:
        """What groups and schedules can set, or None if only the built optimizer can tell."""
        return None

    def create(self, first: tuple[Any, ...], args: Args, tensors: Sequence[Tensor]) -> Any:
        """Call the factory. `tensors` are all that the optimizer covers, on any rank."""
        return self.factory(*first, **args)
