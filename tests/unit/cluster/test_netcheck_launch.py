"""What `netcheck` makes of a launcher's variables and of NCCL's log."""

import pytest

from gpuwatchd.cluster.netcheck.launch import absent_hosts, read_launch
from gpuwatchd.cluster.netcheck.side import read_transports
from gpuwatchd.model.errors import UsageError

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "gpu01", "MASTER_PORT": "29500"}
SRUN = {
    "SLURM_PROCID": "2",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "gpu[01-02,07],big1",
    "SLURM_JOB_ID": "12",
    "SLURM_STEP_ID": "0",
    "SLURMD_NODENAME": "gpu07",
}


def test_under_srun_the_nodes_meet_on_the_first_and_each_step_has_its_own_port():
    launch = read_launch(SRUN)
    assert (launch.rank, launch.size, launch.host, launch.master) == (2, 4, "gpu07", "gpu01")
    assert not launch.shares_node
    others = [SRUN | {"SLURM_STEP_ID": "1"}, SRUN | {"SLURM_JOB_ID": "13"}]
    assert len({launch.port, *(read_launch(each).port for each in others)}) == 3
    chosen = read_launch(SRUN | {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "1234"})
    assert (chosen.master, chosen.port) == ("10.0.0.1", 1234)


def test_rank_0_serves_the_store_unless_torchrun_does():
    assert read_launch(TORCHRUN).serves_store
    assert not read_launch(TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "True"}).serves_store
    assert not read_launch(TORCHRUN | {"RANK": "1"}).serves_store


def test_torchruns_ranks_outrank_those_of_the_srun_that_started_it():
    assert read_launch(SRUN | TORCHRUN).rank == 0


@pytest.mark.parametrize(
    "variables", [TORCHRUN | {"LOCAL_WORLD_SIZE": "2"}, SRUN | {"SLURM_STEP_NUM_TASKS": "8"}]
)
def test_several_on_a_node_are_noticed(variables):
    assert read_launch(variables).shares_node


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({}, "no launcher"),
        ({"SLURM_JOB_ID": "12", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, "no launcher"),
        ({"RANK": "0"}, "WORLD_SIZE is ''"),
        (TORCHRUN | {"RANK": "4"}, "RANK is '4', and not a number from 0 to 3"),
        (TORCHRUN | {"WORLD_SIZE": "1"}, "a pair needs two"),
        (TORCHRUN | {"WORLD_SIZE": "9" * 30}, "WORLD_SIZE"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "MASTER_PORT"),
        (TORCHRUN | {"MASTER_ADDR": " "}, "MASTER_ADDR"),
    ],
)
def test_a_wrong_variable_is_named(variables, complaint):
    with pytest.raises(UsageError, match=complaint):
        read_launch(variables)


@pytest.mark.parametrize(
    ("arrived", "names"),
    [
        ({0: "gpu01", 2: "gpu07"}, {1: "gpu02", 3: "big1"}),
        ({0: "gpu07", 1: "big1", 2: "gpu01"}, {3: "gpu02"}),
        ({0: "gpu07", 1: "big1"}, {2: "one of gpu01, gpu02", 3: "one of gpu01, gpu02"}),
        ({0: "pod-a", 1: "pod-b"}, {}),
    ],
)
def test_absent_nodes_are_named_only_as_far_as_that_is_certain(arrived, names):
    assert absent_hosts(read_launch(SRUN), arrived) == names


@pytest.mark.parametrize(
    ("lines", "transports"),
    [
        (["Channel 00/0 : 9[1] -> 0[0] [receive] via NET/IB/0/GDRDMA"], ("IB/GDRDMA",)),
        (["Ring 00 : 15[41000] -> 0[1b000] [receive] via NET/IB/0"], ("IB",)),
        (["Channel 01/0 : 0[0] -> 8[0] [send] via NET/AWS Libfabric/2(3)/GDRDMA"], ("AWS Libfabric/GDRDMA",)),
        (["Using network IB", "Channel 03/0 : 15[7] -> 6[6] [send] via NET/Socket/3"], ("Socket",)),
        (["Using network Socket"], ("Socket",)),
        (["NET/Socket : Using [0]ib0:10.0.0.1<0>", "Channel 01/0 : 8[0] -> 15[7] via P2P/IPC/read"], ()),
    ],
)
def test_the_transport_is_that_of_the_connections_between_nodes(lines, transports):
    assert read_transports("".join(f"n1:5:6 [0] NCCL INFO {line}\n" for line in lines)) == transports
