"""Turns Determined's experiment config into ours: each key is kept, mapped, ignored or refused."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from harness.config import Problem
from harness.config.problems import shown
from harness.config.references import escaped
from harness.determined.detection import LITERAL_SECTIONS

Section = dict[str, Any]

IGNORED = {
    "": (
        *("bind_mounts", "data_layer", "debug", "integrations", "internal", "log_policies", "pbs"),
        *("preemption_timeout", "profiling", "project", "records_per_epoch", "retention_policy"),
        *("security", "slurm", "tensorboard_storage", "workspace"),
    ),
    "environment": (
        *("add_capabilities", "drop_capabilities", "force_pull_image", "image", "pod_spec"),
        *("ports", "proxy_ports", "registry_auth"),
    ),
    "resources": (
        *("agent_label", "devices", "is_single_node", "native_parallel", "priority"),
        *("resource_pool", "shm_size", "slots", "weight"),
    ),
    "optimizations": (
        *("auto_tune_tensor_fusion", "average_training_metrics", "grad_updates_size_file"),
        "mixed_precision",
    ),
    "checkpoint_storage": (
        *("access_key", "account_url", "bucket", "checkpoint_path", "connection_string"),
        *("container", "container_path", "credential", "endpoint_url", "host_path", "prefix"),
        *("propagation", "secret_key", "storage_path", "tensorboard_path", "type"),
    ),
}
_REFUSED_SEARCHERS = ("adaptive", "adaptive_simple", "custom", "pbt", "sync_halving")
_FOREIGN_REFERENCE = re.compile(r"(?<!\$)\$\{(?!\s*hyperparameters\.)")


def section(raw: Section, name: str) -> Section:
    """The mapping under a key. Anything else is left for validation to report."""
    if raw.get(name) is None:
        raw[name] = {}
    return raw[name] if isinstance(raw[name], dict) else {}


def take_ignored(raw: Section) -> dict[str, Any]:
    """Remove what only means something on a cluster, and return it by dotted key."""
    taken = {}
    for name, keys in IGNORED.items():
        within = section(raw, name) if name else raw
        for key in [key for key in within if key in keys]:
            if (value := within.pop(key)) is not None:
                taken[f"{name}.{key}" if name else key] = value
    return taken


def keep_text_literal(raw: Section) -> list[str]:
    """Returns the sections that keep an `${env.NAME}`, whose author may expect its value."""
    sections = [key for key in LITERAL_SECTIONS if key in raw]
    with_variable = [key for key in sections if re.search(r"(?<!\$)\$\{env\.", str(raw[key]))]
    for key in sections:
        raw[key] = escaped(raw[key], _FOREIGN_REFERENCE)
    return with_variable


def map_searcher(searcher: Section) -> None:
    name = searcher.get("name")
    if name in _REFUSED_SEARCHERS:
        raise Problem(
            ("searcher", "name"),
            f"Determined's {name} searcher is not supported; use adaptive_asha, random or grid",
        )
    if searcher.pop("source_trial_id", None) is not None:
        raise Problem(
            ("searcher", "source_trial_id"),
            "only a Determined master knows its trials; download the checkpoint, and give its "
            "folder as searcher.source_checkpoint_uuid",
        )
    searcher.pop("stop_once", None)  # As in Determined 0.38, trials stop and are never paused.
    if name == "async_halving":
        if (rungs := searcher.pop("num_rungs", None)) is None:
            raise Problem(("searcher", "num_rungs"), "required by the async_halving searcher")
        searcher.update(name="adaptive_asha", bracket_rungs=[rungs])


def map_time(searcher: Section, has_own_loop: bool) -> tuple[str | None, bool]:
    """Returns `time_metric`, and whether the length is in a unit that only the script knows.

    Such a length is kept as a number of batches.
    """
    name, amount = searcher.pop("time_metric", None), searcher.pop("max_time", None)
    if name is None and amount is None:
        is_bare = has_own_loop and type(searcher.get("max_length")) is int
        if is_bare:
            searcher["max_length"] = {"batches": searcher["max_length"]}
        return None, is_bare
    is_known = name in ("batches", "epochs")
    if not (is_known or (has_own_loop and isinstance(name, str))):
        kinds = "any validation metric" if has_own_loop else "batches or epochs"
        raise Problem(("searcher", "time_metric"), f"time can be {kinds}, not {shown(name)}")
    if type(amount) is not int or amount < 1:
        message = f"expected a number of {name}, not {shown(amount)}"
        raise Problem(("searcher", "max_time"), message)
    if not isinstance(searcher.get("max_length"), dict):
        searcher["max_length"] = {name if is_known else "batches": amount}
    return name, not is_known


def map_storage(storage: Section) -> Path | None:
    """Keep checkpoints where Determined did, if this machine has that folder. Returns it."""
    # Each trial's best include the experiment's.
    if type(best := storage.pop("save_experiment_best", None)) is int and best:
        own = storage.get("save_trial_best")
        storage["save_trial_best"] = max(best, own) if type(own) is int else own or best
    keys = {"shared_fs": ("host_path", "storage_path"), "directory": ("container_path",)}
    used = keys.get(str(storage.get("type")), ())
    parts = [str(storage[key]) for key in used if storage.get(key)]
    if not (parts and storage.get(used[0]) and Path(parts[0]).is_dir()):
        return None
    for key in ("type", *used):
        storage.pop(key, None)
    folder = Path(*parts).absolute()
    if "url" not in storage and not _lies_in(folder, Path(parts[0])):
        raise Problem(
            ("checkpoint_storage", "storage_path"),
            f"{os.path.normpath(folder)} is outside host_path; to keep checkpoints there, "
            f"set checkpoint_storage.url={folder}",
        )
    storage.setdefault("url", str(folder))
    return folder


def _lies_in(path: Path, folder: Path) -> bool:
    return Path(os.path.abspath(os.path.expandvars(path))).is_relative_to(os.path.abspath(folder))


def take_variables(raw: Section) -> list[str]:
    """All of `environment_variables`. The config keeps those that depend on no other variable.

    Expanded, the others could write a secret into the run's folder.
    """
    environment = section(raw, "environment")
    entries = environment.get("environment_variables")
    if isinstance(entries, dict):
        entries = environment["environment_variables"] = _for_this_machine(entries, raw)
    if not isinstance(entries, list):
        return []
    valid = [e for e in entries if isinstance(e, str) and re.fullmatch(r"[^\s=\0]+=[^\0]*", e)]
    dependent = tuple(entry.partition("=")[0] + "=" for entry in valid if "$" in entry)
    environment["environment_variables"] = [
        entry for entry in entries if entry not in valid or not entry.startswith(dependent)
    ]
    return valid


def _for_this_machine(by_device: Section, raw: Section) -> Any:
    for key in by_device.keys() - {"cpu", "cuda", "gpu", "rocm"}:
        path = ("environment", "environment_variables", key)
        raise Problem(path, "expected cpu, cuda or rocm; or a list of NAME=value for all")
    cpu, rocm = by_device.get("cpu") or [], by_device.get("rocm") or []
    cuda = by_device.get("cuda") or by_device.get("gpu") or []
    resources = section(raw, "resources")
    if resources.get("slots_per_trial") == 0 or resources.get("device") == "cpu":
        return cpu
    import torch  # Slow, and no other key needs it.

    from harness.devices import has_gpu

    return cpu if not has_gpu() else rocm if torch.version.hip else cuda
