"""Each mistake is told once, at its line and key, in the file's own terms."""
# ruff: noqa: E501 (the tables read best with a case on each line)

import pytest

from harness.config import Problem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimisations: {}", "optimisations: unknown key; did you mean 'optimizations'?"),
        ("slots_per_trial: 2", "slots_per_trial: unknown key here; did you mean 'resources.slots_per_trial'?"),
        ("resources: {max_restarts: 2}", "resources.max_restarts: unknown key here; did you mean 'max_restarts'?"),
        ("reproducibility: {zzz: 1}", "reproducibility.zzz: unknown key; the keys here are experiment_seed"),
        ("resources: 2", "resources: expected a mapping, not 2"),
        ("max_restarts: true", "max_restarts: expected a whole number, not true"),
        ("max_restarts: 1.5", "max_restarts: expected a whole number, not 1.5"),
        ("max_restarts: -1", "max_restarts: must be at least 0, not -1"),
        ("max_restarts: '3'", "max_restarts: expected a whole number, not '3'; remove the quotes"),
        ("perform_initial_validation: yes", "perform_initial_validation: expected true or false, not 'yes'; write true"),
        ("name: 2024", "name: expected text, not 2024; put it in quotes"),
        ("name: ''", "name: must not be empty"),
        ("labels: a", "labels: expected a list, not 'a'; for a list of one, write [a]"),
        ("entrypoint: 3", "entrypoint: expected text or a list, not 3"),
        ("entrypoint: [python, 3]", "entrypoint.1: expected text, not 3; put it in quotes"),
        ("checkpoint_policy: bset", "checkpoint_policy: expected 'best', 'all' or 'none', not 'bset'; did you mean 'best'?"),
        ("distributed: {timeout: .inf}", "distributed.timeout: expected a finite number, not inf"),
        ("distributed: {hosts: [node1]}", "distributed.hosts.0: expected host:slots, such as node1:4, not 'node1'"),
        ("data: {3: a}", "data.3: a name here must be text; put it in quotes"),
        ("environment: {environment_variables: [A]}", "environment.environment_variables.0: expected NAME=value, not 'A'"),
        ("callbacks: {a: {callback: comet}}", "callbacks.a.callback: expected module:Class, mlflow or wandb, not 'comet'"),
        ("searcher: {metric: loss}", "searcher.max_length: required, as in max_length: {epochs: 10}"),
        ("searcher: {max_lenght: {epochs: 1}}", "searcher.max_lenght: unknown key; did you mean 'max_length'?"),
        ("searcher: {max_length: 5}", "searcher.max_length: give a unit, as in {epochs: 5} or {batches: 5}"),
        ("searcher: {max_length: {epochs: 0}}", "searcher.max_length.epochs: must be at least 1, not 0"),
        ("searcher: {max_length: {epochs: 1, batches: 1}}", "searcher.max_length: give exactly one of batches, records, epochs"),
        ("searcher: {name: tpe, max_length: {epochs: 1}}", "searcher.max_trials: required by the tpe searcher"),
        ("resources: {slots_per_trial: 2, min_slots: 3}", "resources.min_slots: it is more than slots_per_trial, 2, which is the most that a trial uses; raise that"),
        ("resources: {slots_per_trial: 4, max_slots: 2}", "resources.max_slots: no trial would fit: it is less than slots_per_trial, 4"),
        ("hyperparameters: {global_batch_size: 0}", "hyperparameters.global_batch_size: must be at least 1, not 0"),
        ("hyperparameters: [a]", "hyperparameters: expected a mapping, not a list"),
    ],
)  # fmt: skip
def test_a_mistake_gets_one_plain_message(faults, text, message):
    assert faults(text) == [f"experiment.yaml:1: {message}"]


@pytest.mark.parametrize(
    ("key", "start"),
    [
        ("shedule: cosine", "shedule: unknown key; did you mean 'schedule'?"),
        ("schedule: {name: cosine, warmupp: 3}", "schedule.warmupp: unknown key; did you mean 'warmup'?"),
        ("schedule: {lr: {name: cosine, warmup: {epoch: 1}}}", "schedule.lr.warmup.epoch: unknown key; did you mean 'epochs'?"),
        ("schedule: {name: cosine, warmup: -1}", "schedule.warmup: must be at least 0, not -1"),
        ("schedule: cosin", "schedule: no schedule is called 'cosin'"),
        ("schedule: {name: one_cycle, moms: 3}", "schedule.moms: expected a list or false, not 3"),
        ("schedule: {name: one_cycle, moms: [1, x, 1]}", "schedule.moms.1: expected a number, not 'x'"),
        ("schedule: {name: one_cycle, moms: [1, 1]}", "schedule.moms: the list is too short"),
        ("groups: [{match: a}, {mach: b}]", "groups.1.mach: unknown key; did you mean 'match'?"),
        ("wrappers: [{ema: {decy: 0.9}}]", "wrappers.0.ema.decy: unknown key; did you mean 'decay'?"),
        ("clip: {norm: 0}", "clip.norm: must be greater than 0, not 0"),
        ("lr: 0.1", "lr: unknown key here; did you mean 'args.lr'?"),
        ("aggregation_frequency: {1: 2}", "aggregation_frequency: give the value for epoch 0"),
        ("args: {lr: {type: log, minval: -3, maxval: -1}}", "args.lr: a range is not searched here"),
    ],
)  # fmt: skip
def test_a_mistake_inside_an_optimizer_gets_one_plain_message(faults, key, start):
    [fault] = faults(f"optimizers:\n  main:\n    recipe: torch.SGD\n    {key}")
    assert fault.startswith(f"experiment.yaml:4: optimizers.main.{start}")


def test_faults_of_every_kind_are_listed_together_in_the_file_s_order(faults):
    text = """
        searcher: {name: grid, max_length: {epochs: -1}}
        name: ${hyperparameters.nme}
        hyperparameters:
          a: 1
          a: 2
          b: {type: int, minval: 1, maxval: 3}
        resorces: {}
    """
    assert [fault.split(": ")[:2] for fault in faults(text, "oops")] == [
        ["--set oops", "expected KEY=VALUE, such as hyperparameters.lr=0.01"],
        ["experiment.yaml:1", "searcher.max_length.epochs"],
        ["experiment.yaml:2", "name"],
        ["experiment.yaml:5", "hyperparameters.a"],
        ["experiment.yaml:6", "hyperparameters.b.count"],
        ["experiment.yaml:7", "resorces"],
    ]


def test_a_flood_of_faults_is_cut_short(faults):
    listed = faults("".join(f"key{i}: 1\n" for i in range(100)))
    assert (len(listed), listed[-1]) == (31, "and 70 more")


def test_an_empty_key_takes_its_default(read):
    config = read("resources:\nname:\noptimizers: {a: {recipe: torch.SGD, args: }}").config
    assert (config.resources.slots_per_trial, config.name) == (1, "experiment")
    assert config.optimizers["a"].args == {}


def test_short_forms_are_understood(read):
    text = """
        checkpoint_storage: s3://bucket/runs
        min_checkpoint_period: {minutes: 0.5}
        hyperparameters: {global_batch_size: 1e3}
        searcher: {max_length: {batches: 1e4}}
    """
    config = read(text).config
    period, length = config.min_checkpoint_period, config.searcher.max_length
    assert config.checkpoint_storage.url == "s3://bucket/runs"
    assert (period.unit, period.value, length.unit) == ("minutes", 0.5, "batches")
    assert repr((length.value, config.hyperparameters["global_batch_size"])) == "(10000, 1000)"


def test_a_later_error_is_placed_at_the_nearest_key_that_was_written(read):
    experiment = read("name: a\noptimizers:\n  main:\n    recipe: torch.SGD")
    error = experiment.error(("optimizers", "main", "args", "lr"), "needed")
    assert str(error) == "experiment.yaml:3: optimizers.main.args.lr: needed"
    assert error.exit_code == 2


def test_adapt_rewrites_the_mapping_and_its_problems_are_placed(read, faults):
    def refuse(raw):
        raise Problem(("workspace",), "not here")

    text = "name: a\nworkspace: b"
    assert (
        read(
            text, adapt=lambda raw: {"name": raw.pop("workspace"), "searcher": raw["searcher"]}
        ).config.name
        == "b"
    )
    assert faults(text, adapt=refuse) == ["experiment.yaml:2: workspace: not here"]
