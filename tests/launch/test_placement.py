import pytest

from harness.collectives.rank_info import RankInfo
from harness.errors import UsageError
from harness.launch.ranks import Placement, RankFailure, launch


def gpus_taken(placement, visible):
    places = [RankInfo.among(["here"] * placement.ranks, rank) for rank in range(placement.ranks)]
    return [placement.gpu_for(rank_info, visible) for rank_info in places]


@pytest.mark.parametrize(
    ("placement", "visible", "expected"),
    [
        (Placement(2), 0, [None, None]),
        (Placement(2), 4, [0, 1]),
        (Placement(2, device="cpu"), 1, [None, None]),
        (Placement(2, gpus=(3, 2)), 4, [3, 2]),
        (Placement(3, share_gpus=True), 2, [0, 1, 0]),
    ],
)
def test_each_rank_takes_a_gpu(placement, visible, expected):
    assert gpus_taken(placement, visible) == expected


def test_more_slots_than_gpus_is_refused():
    with pytest.raises(UsageError, match=r"3 ranks on a machine with 2 GPUs.*share_gpus"):
        gpus_taken(Placement(3), visible=2)


def test_asking_for_a_missing_gpu_is_a_usage_error():
    with pytest.raises(RankFailure, match=r"^The trial asks for a GPU") as caught:
        launch(lambda c, _: None, Placement(2, device="cuda"), env={"CUDA_VISIBLE_DEVICES": ""})
    assert caught.value.exit_code == 2


def test_hosts_are_filled_in_order():
    assert Placement(3, hosts=("a:2", "b:2", "c:2")).slots_by_host() == {"a": 2, "b": 1}


@pytest.mark.parametrize("entry", ["node1", "node1:0", "a b:2", "$(x):2", "-v:2"])
def test_a_host_is_a_name_and_a_count(entry):
    with pytest.raises(UsageError, match="should look like node1:4"):
        Placement(2, hosts=(entry,)).slots_by_host()


def test_too_few_slots_on_the_hosts_is_refused():
    with pytest.raises(UsageError, match="has only 2 slots"):
        Placement(3, hosts=("a:2",)).slots_by_host()


def test_hosts_that_are_this_machine_need_no_ssh():
    placement = Placement(2, "torch", "cpu", hosts=("localhost:2",))
    assert launch(lambda c, _: c.local_size, placement) == [2, 2]


def test_horovod_joins_machines_with_unequal_numbers_of_ranks(monkeypatch):
    among = RankInfo.among
    monkeypatch.setattr(RankInfo, "among", lambda _, rank: among(["small", "big", "big"], rank))
    places = launch(lambda c, _: c.allgather_object(c.cross_rank), Placement(3, "horovod", "cpu"))
    assert places == [[0, 1, 1]] * 3
