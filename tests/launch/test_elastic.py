"""Machines are lost and join, and the run ends with the bits of an undisturbed one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.clusters import OverSsh, UnderTorchrun
from benchmarks.faults import Project, in_pieces, undisturbed_ending

pytestmark = pytest.mark.long

SETTINGS = in_pieces(batches=30)


def over_ssh(folder):
    with OverSsh(folder, 2, SETTINGS) as cluster:
        cluster.train_to(9)
        cluster.lose(0, "SIGKILL")
        cluster.train_to(13)
        cluster.join(0)
        cluster.train_to(20)
        cluster.lose(0, "SIGTERM")
        return cluster.finish()


def with_a_spare(folder):
    with OverSsh(folder, 2, SETTINGS | {"resources.slots_per_trial": 1}) as cluster:
        cluster.train_to(7)
        cut_off = cluster.positions()[0].pid
        cluster.lose(0, "dead link")
        cluster.allow(10)  # A row of metrics is then due, on both sides of the link.
        cluster.wait(lambda: (cut_off, 9) in [(x.pid, x.batch) for x in cluster.positions()])
        return cluster.finish()


def under_torchrun(folder):
    with UnderTorchrun(folder, 2, SETTINGS) as cluster:
        cluster.train_to(9)
        cluster.lose(0, "dead link")
        cluster.train_to(13)
        cluster.join(0)
        return cluster.finish()


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """What a scenario returns, once its bits are checked. They mostly wait, so all run at once."""
    path = tmp_path_factory.mktemp("elastic")
    backends = {over_ssh: "horovod", with_a_spare: "auto", under_torchrun: "torch"}
    projects = {each: Project(path / each.__name__, backend=backends[each]) for each in backends}
    with ThreadPoolExecutor() as threads:
        runs = {each: threads.submit(each, project.path) for each, project in projects.items()}
    expected = undisturbed_ending(path, SETTINGS)

    def checked(scenario):
        result = runs[scenario].result()
        assert projects[scenario].ending_on_any_ranks("run") == expected
        return result

    return checked


def assert_in_order(output, *texts):
    rest = output
    for text in texts:
        assert text in rest, output
        rest = rest.partition(text)[2]


def test_a_run_goes_on_without_a_host_and_takes_it_back(outcome):
    assert_in_order(
        outcome(over_ssh),
        "in 2 ranks over Horovod",
        "Going on without 10.77.0.1, on 1 rank.",
        "in one process, on the CPU, from the checkpoint",
        "to take back 10.77.0.1.",
        "in 2 ranks over Horovod",
        "A signal stopped the ranks",
        "in one process",
        "Completed after 30 batches",
    )


def test_a_rank_0_that_trains_on_behind_a_dead_link_writes_nothing(outcome):
    output = outcome(with_a_spare)
    assert_in_order(output, "lost contact with rank 0", "without 10.77.0.1, on 1 rank.")


def test_torchrun_goes_on_without_the_node_of_rank_0_and_takes_it_in_again(outcome):
    output = outcome(under_torchrun)
    assert "Rank 0 lost contact with rank 1 on 10.77.0.2 at batch" in output
    assert_in_order(
        output,
        "Rank 1 stopped: it lost contact with rank 0.",
        "in one process, on the CPU, from the checkpoint",
        "Interrupted after",
        "in 2 ranks over torch.distributed",
        "Completed after 30 batches",
    )
