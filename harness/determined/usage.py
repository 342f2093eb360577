"""What a project's code uses of Determined, read from its source without running it."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.determined.detection import Module, imported_by, modules_of, start_of
from harness.determined.errors import BUILD_MODEL, Unsupported

_OTHER_APIS = {
    "determined.core.DistributedContext.from_deepspeed": "DeepSpeed",
    "determined.core.DistributedContext.from_tf_config": "Keras",
    "determined.estimator": "TensorFlow's Estimator",
    "determined.experimental.core_v2.init": "Detached mode",
    "determined.keras": "Keras",
    "determined.pytorch.deepspeed": "DeepSpeed",
    "determined.pytorch.dsat": "DeepSpeed",
    "determined.pytorch.experimental": "Batch processing",
    "determined.pytorch.lightning": "Lightning",
    "determined.searcher": "A custom searcher",
}
_FITTING = ("pytorch.init", "pytorch.Trainer", "determined.pytorch.*")
_OTHER_USES_OF_TRIALS = ("core.init", "load_trial_from_checkpoint_path", "harness.load_trial")
_JOINING = ("core.init", ".init_process_group", "hvd.init", "horovod.torch.init")
_STARTING = (
    *("multiprocessing.spawn", "multiprocessing.start_processes", "multiprocessing.Process"),
    *("multiprocessing.get_context", "subprocess.Popen", "core.DistributedContext()"),
    "core.DummyDistributedContext()",
)


@dataclass(frozen=True)
class Usage:
    """What a script or a trial's module does, with the project's modules that it imports."""

    fits: bool
    """It has a `PyTorchTrial` trained, and so has no loop of its own."""
    joins_ranks: bool
    """It expects to be one of several processes."""
    starts_workers: bool
    """It starts its own worker processes, or declares that it runs alone."""
    uses_core: bool
    is_native: bool
    """It calls `harness.init()`."""
    refusal: Unsupported | None
    """The error for the first thing that we lack and that it is sure to use."""


def read_usage(entrypoint: Any, folder: Path) -> Usage:
    start = start_of(entrypoint)
    modules = {each.name: _Code(each) for each in modules_of(start, folder)} if start else {}
    names = {name for code in modules.values() for name in code.all_names()}

    def uses(endings: tuple[str, ...]) -> bool:
        return any(name.endswith(endings) for name in names)

    # A script that has a trial and no other use for it has forgotten to fit it.
    fits = uses(_FITTING) or (uses(("PyTorchTrial",)) and not uses(_OTHER_USES_OF_TRIALS))
    refusal = next(_refusals(modules, folder), None)
    return Usage(
        fits=fits,
        joins_ranks=uses(_JOINING),
        starts_workers=uses(_STARTING),
        uses_core=uses(("core.init",)),
        is_native="harness.init" in names,
        refusal=refusal,
    )


class _Code:
    """A module, whose names can be traced to what it has imported."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._aliases = {
            alias.asname or alias.name: full
            for node in ast.walk(module.tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias, full in zip(node.names, imported_by(node, module), strict=True)
        }

    def all_names(self) -> Iterator[str]:
        for node in ast.walk(self.module.tree):
            yield from self.names_in(node)

    def names_in(self, node: ast.AST) -> list[str]:
        """In full, as `determined.core.init`. A call adds its brackets."""
        match node:
            case ast.Import() | ast.ImportFrom():
                return imported_by(node, self.module)
            case ast.Name(id=name):
                return [self._aliases.get(name, name)]
            case ast.Attribute(value=owner, attr=name):
                return [f"{each}.{name}" for each in self.names_in(owner)]
            case ast.Call(func=function):
                return [f"{each}()" for each in self.names_in(function)]
        return []


def _refusals(modules: dict[str, _Code], folder: Path) -> Iterator[Unsupported]:
    for code, node in _sure_to_run(modules):
        file = code.module.file
        shown = file.relative_to(folder) if file.is_relative_to(folder) else file
        place = f"{shown}:{getattr(node, 'lineno', 1)}"
        if _has_build_model_api(node):
            yield Unsupported(f"Determined's build_model API ({place})", BUILD_MODEL)
        for name in code.names_in(node):
            for api, title in _OTHER_APIS.items():
                if f"{name}.".startswith(f"{api}."):
                    yield Unsupported(f"{title} ({place}): {api}")


def _has_build_model_api(node: ast.AST) -> bool:
    if not isinstance(node, ast.ClassDef):
        return False
    if not any("PyTorchTrial" in ast.unparse(base) for base in node.bases):
        return False
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    if not methods.keys() >= {"build_model", "optimizer", "train_batch"}:
        return False
    return any(each.arg == "model" for each in methods["train_batch"].args.args)


def _sure_to_run(modules: dict[str, _Code]) -> Iterator[tuple[_Code, ast.AST]]:
    """The nodes under no condition, in the modules and functions that such nodes name."""
    waiting = [(code, code.module.tree.body) for code in list(modules.values())[:1]]
    functions: dict[str, list[tuple[_Code, list[ast.stmt]]]] = defaultdict(list)
    named: set[str] = set()
    unvisited = dict(list(modules.items())[1:])
    while waiting:
        code, body = waiting.pop(0)
        for node in _unconditional(body, is_main=code.module.name == next(iter(modules))):
            yield code, node
            if isinstance(node, ast.FunctionDef):
                functions[node.name].append((code, node.body))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name in imported_by(node, code.module):
                    reached = [each for each in unvisited if f"{name}.".startswith(f"{each}.")]
                    waiting += [(c, c.module.tree.body) for c in map(unvisited.pop, reached)]
            elif isinstance(node, ast.Call):
                named |= {name.rpartition(".")[2] for name in code.names_in(node.func)}
        for name in named & functions.keys():
            waiting += functions.pop(name)


def _unconditional(nodes: Iterable[ast.AST], is_main: bool) -> Iterator[ast.AST]:
    for node in nodes:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from _unconditional(node.body if is_main else [], is_main)
        elif isinstance(node, ast.FunctionDef):
            yield node
            continue
        elif not isinstance(
            node, ast.If | ast.IfExp | ast.BoolOp | ast.Try | ast.Match | ast.Lambda
        ):
            yield node
            yield from _unconditional(ast.iter_child_nodes(node), is_main)
        if isinstance(node, ast.ClassDef):
            continue
        if any(isinstance(each, ast.Return) for each in ast.walk(node)):
            return
