import shlex

import pytest

FILE = """
    hyperparameters:
      dropout: {type: double, minval: 0, maxval: 1}
      beta1: 0.9
    data:
      a: &shared {sizes: [1, 2]}
      b: *shared
    checkpoint_storage: saved
    optimizations: {aggregation_frequency: {0: 1}}
    searcher: {max_length: {epochs: 3}}
"""


def test_values_are_yaml_and_later_flags_win(read):
    flags = "name=a", "name=b=c", "hyperparameters.beta2=1e-3", "labels=[x, y]"
    config = read(FILE, *flags, "description=${hyperparameters.beta2}!").config
    assert (config.name, config.labels, config.description) == ("b=c", ["x", "y"], "0.001!")


def test_a_value_replaces_a_range(read):
    experiment = read(FILE, "hyperparameters.dropout=0.5")
    assert (experiment.space, experiment.raw["hyperparameters"]["dropout"]) == ({}, 0.5)


def test_a_flag_changes_one_use_of_an_anchor(read):
    data = read(FILE, "data.a.sizes.0=5", "data.a.sizes[1]=6").config.data
    assert data == {"a": {"sizes": [5, 6]}, "b": {"sizes": [1, 2]}}


def test_a_flag_reaches_into_short_forms_and_missing_sections(read):
    config = read(
        FILE,
        "searcher.max_length.batches=7",
        "checkpoint_storage.save_trial_best=3",
        "optimizations.aggregation_frequency.5=4",
        "resources.slots_per_trial=2",
    ).config
    assert config.searcher.max_length.model_dump() == {"batches": 7}
    assert (config.checkpoint_storage.url, config.checkpoint_storage.save_trial_best) == (
        "saved",
        3,
    )
    assert config.optimizations.aggregation_frequency == {0: 1, 5: 4}
    assert config.resources.slots_per_trial == 2


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("name", "expected KEY=VALUE"),
        ("a..b=1", "expected KEY=VALUE"),
        ("resorces.device=cpu", "resorces: unknown key; did you mean 'resources'?"),
        ("searcher.max_length.epochs=ten", "epochs: expected a whole number, not 'ten'"),
        ("hyperparameters.droput=0.1", "did you mean 'dropout'?"),
        ("hyperparameters.beta1.x=1", "hyperparameters.beta1: is 0.9, so it has no 'x'"),
        ("data.a.sizes.2=1", "data.a.sizes: is a list of 2"),
        ("name=@home", "the value is read as YAML"),
    ],
)
def test_an_error_names_the_flag(faults, flag, message):
    [fault] = faults(FILE, flag)
    assert fault.startswith(f"--set {flag}: ")
    assert message in fault


def test_a_fault_inside_a_replaced_mapping_names_the_flag_and_not_the_old_line(faults):
    assert faults(FILE, "searcher={max_length: {epochs: 0}}") == [
        "--set 'searcher={max_length: {epochs: 0}}': "
        "searcher.max_length.epochs: must be at least 1, not 0"
    ]


SWEPT = """
    hyperparameters: {lr: 0.1, betas: [0.9, 0.99], act: relu, sizes: '8,8'}
    optimizers: {main: {recipe: torch.SGD, args: {lr: 0.1}}}
    data: {fold: 0}
"""


def value_at(config, key):
    value = config.model_dump()
    for name in key.split("."):
        value = value[int(name) if name.isdigit() else name]
    return value


@pytest.mark.parametrize(
    ("key", "text", "values"),
    [
        ("hyperparameters.lr", "0.1,0.01", [0.1, 0.01]),
        ("hyperparameters.lr", "1e-3, 1e-4,", [1e-3, 1e-4]),
        ("hyperparameters.lr", "choice(0.1,0.01)", [0.1, 0.01]),
        ("hyperparameters.lr", "range(1,5)", ["FIRST", "SECOND"]),
        ("hyperparameters.betas", "(0.8, 0.9)", [0.8, 0.9]),
        ("hyperparameters.global_batch_size", "4,8", [4, 8]),
        ("hyperparameters.new", "1,2", [1, 2]),
        ("hyperparameters.betas.0", "0.8,0.9", [0.8, 0.9]),
        ("optimizers.main.args.lr", "0.1,0.01", [0.1, 0.01]),
        ("optimizers.main.recipe", "torch.SGD,torch.Adam", ["torch.SGD", "torch.Adam"]),
        ("reproducibility.experiment_seed", "1,2,3", [1, 2, 3]),
        ("data.fold", "0,1", [0, 1]),
    ],
)
def test_several_values_point_to_a_grid_that_tries_them(read, faults, key, text, values):
    _, *remedies = faults(SWEPT, f"{key}={text}")
    grid, *others = (shlex.split(line.partition(": ")[2])[1::2] for line in remedies)
    experiment = read(SWEPT, *grid)
    configs = map(experiment.resolve, experiment.points_to_check())
    assert [value_at(config, key) for config in configs] == values
    assert experiment.config.searcher.name == "grid"
    for flags, meant in zip(others, [values, text], strict=False):
        assert value_at(read(SWEPT, *flags).config, key) == meant


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("flag", ["description=1,2", "hyperparameters.sizes=64,32"])
def test_text_may_have_commas(read, flag):
    key, text = flag.split("=")
    assert value_at(read(SWEPT, flag).config, key) == text


@pytest.mark.parametrize("flag", ["data.gpus=0,1", "hyperparameters.act=relu,gelu"])
def test_where_text_may_be_meant_it_is_kept_with_a_warning(read, flag):
    key, text = flag.split("=")
    with pytest.warns(UserWarning, match="taken as one text.*\n.*searcher.name=grid"):
        assert value_at(read(SWEPT, flag).config, key) == text
