"""srun's tasks, as processes with the variables that its manual lists, and Ray's nodes, as a stand-in."""

import json
import multiprocessing
import os
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import assert_identical, exit_code, forked, train

import treadle
from treadle.engine.backend.slurm import first_host


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(work, variables):
    def child():
        os.environ.update({name: str(value) for name, value in variables.items()}, GLOO_SOCKET_IFNAME="lo")
        work()

    return forked(child)


def srun(*works, tasks=None, **more):
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 1, "MASTER_PORT": free_port()}
    step |= {"SLURM_STEP_NUM_TASKS": tasks or len(works), "SLURM_NTASKS": tasks or len(works)} | more
    forks = multiprocessing.get_context("fork").Barrier(len(works))  # as srun, which starts none until all exist
    works = [lambda work=work: (forks.wait(), work()) for work in works]
    started = [start(work, step | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n, work in enumerate(works)]
    assert [exit_code(each) for each in started] == [0] * len(works)


def trains(run, ranks):
    def work():
        model = train(run)[0]
        assert (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1) == ranks
        Path(f"task{os.environ.get('SLURM_PROCID')}").write_text(json.dumps([p.tolist() for p in model.parameters()]))

    return work


def test_tasks_that_name_one_run_are_its_ranks_and_the_others_stay_alone():
    srun(trains("own", 1), trains("both", 2), trains(Path("both").absolute(), 2))
    torchrun = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [start(trains("torchrun", 2), torchrun | {"RANK": n}) for n in range(2)]
    assert [exit_code(each) for each in ranks] == [0, 0]
    assert Path("task1").read_text() == Path("task2").read_text() == Path("taskNone").read_text()
    assert_identical(train("own"), train("plain"))


def test_ranks_that_go_on_to_different_runs_are_refused():
    def work():
        train("first")
        train("second")
        with pytest.raises(treadle.UsageError, match="now name different ones"):
            train(f"third{os.environ['SLURM_PROCID']}")

    srun(work, work, SLURM_STEP_NUM_NODES=2, SLURM_STEP_NODELIST="127.0.0.[1-2]")


def test_a_task_goes_on_without_those_that_never_come():
    def work():
        with pytest.warns(UserWarning, match="only 1 of srun's 2 tasks"):
            train(f"run{os.environ['SLURM_PROCID']}")

    srun(work, tasks=2, TREADLE_SRUN_WAIT=0.2)
    srun(lambda: None, work, TREADLE_SRUN_WAIT=0.2)


@pytest.mark.filterwarnings("error:only")
def test_nobody_waits_for_a_task_that_names_no_run():
    srun(trains(False, 1), trains("both", 2), trains(None, 1), trains("both", 2), TREADLE_SRUN_WAIT=30)


@pytest.mark.filterwarnings("error:only")
def test_nobody_waits_for_a_task_that_has_ended():
    def work():
        os.environ["SLURM_TASK_PID"] = str(os.getpid())
        trains("run", 1)()

    def daemon():
        Path("/proc/self/comm").write_text("slurmstepd")
        srun(lambda: None, work, TREADLE_SRUN_WAIT=30)

    assert exit_code(forked(daemon)) == 0


def test_tasks_join_after_a_warm_up_and_a_dry_run():
    def work():
        def lag(step):
            time.sleep(0.5 * int(os.environ["SLURM_PROCID"]))

        train(False, steps=1, hooks=[lag])
        train("both", dry_run=True)
        trains("both", 2)()

    srun(work, work)


@pytest.mark.filterwarnings("error:only")
@pytest.mark.parametrize("shell", [{}, {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PTY_PORT": 1}])
def test_a_batch_script_and_an_interactive_shell_wait_for_nobody(shell):
    variables = {"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "TREADLE_SRUN_WAIT": 0} | shell
    assert exit_code(start(trains("run", 1), variables)) == 0


def test_the_first_host_of_a_list():
    lists = ["a", "a,b", "gpu[03-06,09],b1", "r[1,4]n[07-09].x", "b,a[1-2]"]
    assert list(map(first_host, lists)) == ["a", "a", "gpu03", "r1n07.x", "b"]


@pytest.mark.parametrize(
    ("visible", "variables", "index"),
    [
        (1, {"SLURM_LOCALID": 3, "LOCAL_RANK": 3, "SLURM_GPUS_PER_TASK": 1}, 0),
        (1, {"SLURM_LOCALID": 3, "LOCAL_RANK": 3}, 0),
        (2, {"SLURM_LOCALID": 3, "LOCAL_RANK": 3, "SLURM_GPUS_PER_TASK": "a100:2"}, 0),
        (4, {"SLURM_LOCALID": 3, "LOCAL_RANK": 3, "SLURM_GPUS_PER_TASK": 1}, 3),
        (4, {"SLURM_LOCALID": 3, "SLURM_STEP_NUM_TASKS": 4}, 3),
        (4, {"SLURM_LOCALID": 0, "LOCAL_RANK": 2, "SLURM_GPUS_PER_TASK": 4, "TORCHELASTIC_RUN_ID": "a"}, 2),
        (1, {"SLURM_LOCALID": 0, "LOCAL_RANK": 1, "TORCHELASTIC_RUN_ID": "a"}, None),
    ],
)
def test_a_task_takes_its_own_gpu(visible, variables, index, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: visible)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    if index is None:
        with pytest.raises(treadle.UsageError, match="only 1 GPUs"):
            treadle.pick_device(None)
    else:
        assert treadle.pick_device(None) == torch.device("cuda", index)


@pytest.fixture
def ray(monkeypatch):
    """Its `nodes` are the cluster's, and `asked` gets each job's share of a GPU. No job ever ends."""
    from treadle.jobs import cluster

    ray = SimpleNamespace(nodes=[], asked=[], cancelled=[], Cluster=cluster.Cluster)

    def options(num_gpus):
        ray.asked.append(num_gpus)
        return SimpleNamespace(remote=lambda *_: len(ray.asked))

    stand_in = SimpleNamespace(
        nodes=lambda: [{"Alive": True, "Resources": each} for each in ray.nodes],
        remote=lambda **_: lambda _: SimpleNamespace(options=options),
        wait=lambda jobs, timeout: ([], jobs),
        cancel=ray.cancelled.append,
    )
    monkeypatch.setattr(cluster, "ray", stand_in)
    monkeypatch.setattr(cluster, "RECOUNT_SECONDS", -1)
    return ray


@pytest.mark.parametrize("nodes", [[{"CPU": 2}, {"CPU": 2}], [{"CPU": 8}, {"CPU": 2, "GPU": 1}]])
def test_ray_refuses_a_job_that_fits_no_node(ray, nodes):
    ray.nodes += nodes
    with pytest.raises(treadle.UsageError, match=r"needs 4 CPUs.*lower --threads"):
        ray.Cluster(None, 4)


def test_ray_follows_gpus_that_come_and_go(ray, monkeypatch):
    ray.nodes[:], task = [{}], SimpleNamespace(job=None)
    cluster, workers = ray.Cluster(None, 1), []
    cluster.start(task)
    for nodes in ([{"CPU": 8, "GPU": 2}], [{"CPU": 8, "GPU": 2}] * 3, [{"CPU": 8}]):
        ray.nodes[1:] = nodes
        cluster.collect()
        cluster.start(task)
        workers.append(cluster.workers)
    assert (workers, ray.asked, ray.cancelled) == ([2, 6, 1], [0, 1, 1, 1], [1])
    monkeypatch.setattr("treadle.jobs.cluster.NODE_SECONDS", -1)
    cluster.collect()
    with pytest.raises(treadle.UsageError, match="and a GPU"):
        cluster.start(task)
