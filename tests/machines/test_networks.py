"""Hosts as network namespaces, stores that outlive a job, and groups that have none."""

import contextlib
import ctypes
import os
import secrets
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from tests.support import ranks


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Two, at 10.9.0.1 and 10.9.0.2, and with no route to anything else."""
    names = [f"ckpt-{secrets.token_hex(3)}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.9.0.{number}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def join(store, size):
    """The fake backend stands for NCCL, which leaves gloo's addresses to us."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    dist.init_process_group("fake", store=store, rank=int(os.environ["RANK"]), world_size=size)


def join_from(hosts, rank_0_calls_itself):
    rank = int(os.environ["RANK"])
    with open(f"/run/netns/{hosts[rank]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    join(dist.TCPStore("10.9.0.1" if rank else rank_0_calls_itself, 29500, 2, is_master=rank == 0), 2)


@pytest.mark.parametrize("rank_0_calls_itself", ["10.9.0.1", "127.0.1.1"])
def test_ranks_offer_the_address_that_leads_to_the_store(tmp_path, hosts, rank_0_calls_itself):
    sharded_ckpt.save(tmp_path, {"weights": torch.arange(4)})

    def job():
        join_from(hosts, rank_0_calls_itself)
        sharded_ckpt.load(tmp_path, state := {"weights": None}, read_from="rank0", timeout=20)
        return state["weights"].tolist()

    assert ranks.run(2, job, init=False, env={"GLOO_SOCKET_IFNAME": None}) == [[0, 1, 2, 3]] * 2


def test_ranks_that_cannot_connect_learn_it_at_set_up(tmp_path, hosts):
    def job():
        join_from(hosts, "10.9.0.1")
        with ranks.our_warnings() as said:
            sharded_ckpt.Checkpointer(tmp_path, timeout=3)
        return said, ranks.error_of(sharded_ckpt.Checkpointer, tmp_path, replicas=2, timeout=3)

    for said, error in ranks.run(2, job, init=False, env={"GLOO_SOCKET_IFNAME": "lo"}):
        assert "GLOO_SOCKET_IFNAME" in said[-1] and "Could not connect the ranks" in error


def test_a_job_that_comes_back_with_other_ranks_ignores_its_earlier_life(tmp_path):
    server = dist.TCPStore("127.0.0.1", port := ranks.free_port(), is_master=True, wait_for_workers=False)

    def life(size, absent=None):
        join(dist.TCPStore("127.0.0.1", port), size)
        time.sleep(0.5 * (dist.get_rank() == 0))
        with contextlib.suppress(sharded_ckpt.RankLostError):
            if dist.get_rank() != absent:
                sharded_ckpt.save(tmp_path, {"size": size}, timeout=20 if absent is None else 2)
                return True

    assert [
        ranks.run(size, life, size, absent, init=False) for size, absent in ((2, None), (3, None), (3, 2), (3, None))
    ] == [[True] * 2, [True] * 3, [None] * 3, [True] * 3]
    assert server.num_keys() < 100


def test_a_group_with_no_store_is_explained(tmp_path):
    def job():
        join(dist.Store(), 2)
        return ranks.error_of(sharded_ckpt.save, tmp_path, {"step": 1}, timeout=5)

    assert all("MPI backend" in each and "gloo or nccl" in each for each in ranks.run(2, job, init=False))
