import os

import pytest

from mge_syncbn.comm import environment


@pytest.mark.parametrize(
    ("variables", "local", "launched"),
    [
        ({}, 1, None),
        ({"PMI_RANK": "0", "PMI_SIZE": "6", "MPI_LOCALNRANKS": "3"}, 3, 6),
        ({"PMI_ID": "0", "MPI_LOCALNRANKS": "3"}, 3, 1),
        (
            {
                "OMPI_COMM_WORLD_RANK": "1",
                "OMPI_COMM_WORLD_SIZE": "8",
                "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
                "PMIX_RANK": "1",
            },
            4,
            8,
        ),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 8, None),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4, None),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3, None),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "5", "SLURM_STEP_TASKS_PER_NODE": "5"}, 5, 5),
        # A batch script is one process, whatever its allocation allows.
        ({"SLURM_TASKS_PER_NODE": "16", "SLURM_NTASKS": "16"}, 1, None),
    ],
)
def test_launchers(monkeypatch, variables, local, launched):
    monkeypatch.setattr(os, "environ", variables)
    assert environment.local_rank_count() == local
    assert environment.launched_rank_count() == launched


@pytest.mark.parametrize("text", ["0", "-1", "two", ""])
def test_a_bad_count_is_named(monkeypatch, text):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", text)
    with pytest.raises(ValueError, match="LOCAL_WORLD_SIZE"):
        environment.local_rank_count()


def test_timeout(monkeypatch):
    monkeypatch.delenv("MGE_SYNCBN_TIMEOUT", raising=False)
    assert environment.timeout() == 1800
    monkeypatch.setenv("MGE_SYNCBN_TIMEOUT", "2.5")
    assert environment.timeout() == 2.5


@pytest.mark.parametrize("text", ["0", "-3", "nan", "soon", ""])
def test_a_bad_timeout_is_named(monkeypatch, text):
    monkeypatch.setenv("MGE_SYNCBN_TIMEOUT", text)
    with pytest.raises(ValueError, match="MGE_SYNCBN_TIMEOUT"):
        environment.timeout()
