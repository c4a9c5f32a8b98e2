"""`doctor`, alone and on ranks."""

import errno
import json
import os
import time

import pytest
import torch

from sharded_ckpt.cli import doctor
from sharded_ckpt.options import Options
from tests.cli.running import as_json, cli
from tests.machines.test_mounts import mount_a_bucket, refusal
from tests.storage.states import nodes
from tests.support import ranks
from tests.support.device import Device
from tests.support.s3 import bucket, s3_port  # noqa: F401


def faults_in(report):
    return {each["name"]: (each["status"], each["detail"]) for each in report["checks"] if each["status"] != "ok"}


def test_alone_it_passes_and_leaves_nothing(tmp_path):
    report = as_json("doctor", tmp_path / "new" / "run")
    assert report["ok"] and len(report["checks"]) == 10 and not os.listdir(tmp_path)
    assert "saved by rows and loaded by columns" in cli("doctor", tmp_path).stdout


def test_in_a_bucket(bucket):  # noqa: F811
    options = [
        f"--storage-option={key}={each if type(each) is str else json.dumps(each)}"
        for key, each in bucket.options.items()
    ]
    assert not faults_in(as_json("doctor", f"{bucket.url}/run", *options)) and not bucket.keys()
    assert (
        "bucket does not exist"
        in faults_in(as_json("doctor", f"{bucket.url}-typo/run", *options, status=1))["writing"][1]
    )


def test_under_srun_it_says_who_shares_a_disk_and_what_a_mount_lacks(tmp_path):
    def job():
        rank, size = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
        os.environ.update(SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS=size, SLURM_STEP_NODELIST="127.0.0.[1-3],other")
        if rank == "2":
            mount_a_bucket()
        return cli("doctor", "run", "--json").stdout

    first, *others = ranks.run(3, job, init=False, cwds=nodes(tmp_path, *"aab"), env={"MASTER_ADDR": None})
    faults = faults_in(json.loads(first))
    assert others == ["", ""] and faults.keys() == {"disks", "features"}
    assert "2 separate disks: ranks 0-1 on" in faults["disks"][1] and "No rename" in faults["features"][1]
    assert not os.listdir(tmp_path / "a") + os.listdir(tmp_path / "b")


def test_a_failure_on_one_rank_is_named_with_its_fix(tmp_path):
    def job():
        if os.environ["RANK"] == "1":
            os.write = refusal(errno.ENOSPC)
        return cli("doctor", "run", "--json", status=1).stdout

    status, detail = faults_in(json.loads(ranks.run(2, job, init=False, cwds=nodes(tmp_path, *"ab"))[0]))["writing"]
    assert status == "failed" and "on rank 1" in detail and "has space" in detail and not os.listdir(tmp_path / "b")


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [("unseen", "failed", "(rank 1)"), ("busy", "failed", "nvidia-smi"), ("unpinned", "warning", "ulimit -l")],
)
def test_a_fault_of_one_ranks_gpu_is_named(tmp_path, fault, status, said):
    def busy(device):
        raise RuntimeError("CUDA error: device is busy or unavailable")

    def job():
        is_faulty, device = os.environ["RANK"] == "1", Device()
        kind = None if is_faulty and fault == "unseen" else torch.device("cuda")
        vars(torch.accelerator).update(current_accelerator=lambda **_: kind, device_count=lambda: 1)
        torch.Tensor.is_pinned = lambda tensor: bool(device.pinned) and not is_faulty
        if is_faulty and fault == "busy":
            torch.cuda.set_device = busy
        return faults_in(doctor.report(str(tmp_path), Options())[0])

    faults = ranks.run(2, job, init=False)[0]
    assert faults.keys() == {"devices"} and faults["devices"][0] == status and said in faults["devices"][1]


def test_a_role_that_may_not_delete_passes_and_is_told_what_is_left(tmp_path):
    def job():
        os.unlink = os.remove = refusal(errno.EACCES)
        return doctor.report(str(tmp_path), Options())[0]

    report = ranks.run(1, job, init=False)[0]
    assert report["ok"] and f"{tmp_path}/.sharded-ckpt-doctor-" in faults_in(report)["clean-up"][1]
    assert sum(each.lstat().st_size for each in tmp_path.rglob("*")) < 2**20


def test_it_cleans_up_when_it_runs_out_of_time(tmp_path):
    def job():
        doctor._ALL_SECONDS, doctor.Doctor._speed = 2, lambda self: time.sleep(60)
        return doctor.report(str(tmp_path), Options())

    report, is_stuck = ranks.run(1, job, init=False)[0]
    assert is_stuck and "No answer within 2 s" in faults_in(report)["speed"][1] and not os.listdir(tmp_path)


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    launcher = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={ranks.free_port()}"]
    output = ranks.command([*launcher, "-m", "sharded_ckpt", "doctor", "run"], tmp_path)
    assert output.count("2 rank(s) on 1 host(s)") == 1 and "Each rank reaches the next" in output
