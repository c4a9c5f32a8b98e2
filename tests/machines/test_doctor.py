"""`doctor`, alone and on ranks."""

import errno
import json
import os

import pytest

from tests.cli.running import as_json, cli
from tests.machines.test_mounts import mount_a_bucket, refusal
from tests.storage.states import nodes
from tests.support import ranks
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


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    launcher = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={ranks.free_port()}"]
    output = ranks.command([*launcher, "-m", "sharded_ckpt", "doctor", "run"], tmp_path)
    assert output.count("2 rank(s) on 1 host(s)") == 1 and "Each rank reaches the next" in output
