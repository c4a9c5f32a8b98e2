"""A rank raises, dies, is stopped, is slow or never arrives."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import sharded_ckpt
from sharded_ckpt.ranks import assembly
from sharded_ckpt.ranks.link import Link
from sharded_ckpt.ranks.store_team import StoreTeam
from sharded_ckpt.storage import local
from tests.storage.states import before, debris, loaded_step, move_to, nodes, save, state_at
from tests.support import ranks
from tests.support.ranks import error_of, our_warnings, the_same

TIMEOUT = 4
# Ranks that hear of a failure wait a little for their threads and for each other, and the machine may be busy.
LATEST = TIMEOUT + 8


class Custom:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


PHASES = {
    "save: describing": (Custom, "state_dict"),
    "save: writing": (local.FileWriter, "write"),
    "save: copying": (Link, "start"),
    "save: committing": (local.LocalFolder, "publish"),
    "load: finding": (local.LocalFolder, "size"),
    "load: reading": (local.FileReader, "window"),
    "load: sending": (Link, "start"),
    "load: applying": (Custom, "load_state_dict"),
}


def fail_in(phase, victim, fault, root, timeout=TIMEOUT):
    """On three disks, with the nodes in another order for a load so that it sends."""
    move_to(nodes(root, *"abc"))
    sharded_ckpt.save("ckpt", state_at(1) | {"custom": Custom()})
    saving = phase.startswith("save")
    move_to(nodes(root, *("abc" if saving else "bca")))
    undo = before(*PHASES[phase], fault if dist.get_rank() == victim else lambda *_: None)
    state = state_at(2) | {"custom": Custom()}
    dist.barrier()
    started = time.monotonic()
    message = error_of(sharded_ckpt.save if saving else sharded_ckpt.load, "ckpt", state, timeout=timeout, replicas=2)
    undo()
    return message, time.monotonic() - started


def explode(*_):
    raise ValueError("a bug of the user's")


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_raises_in_any_phase_is_named_and_the_next_save_works(tmp_path, victim):
    def job():
        messages = []
        for number, phase in enumerate(PHASES):
            messages.append(fail_in(phase, victim, explode, tmp_path / str(number), timeout=600)[0])
            assert loaded_step("ckpt") in ([1, 2] if "committing" in phase else [1]), phase
            save("ckpt", 3)
            assert loaded_step("ckpt") == 3 and not debris("ckpt"), phase
        return messages

    for message in the_same(ranks.run(3, job, timeout=300)):
        assert f"on rank {victim} (host" in message and "ValueError: a bug of the user's" in message


@pytest.mark.parametrize("action", ["save", "load"])
def test_a_rank_that_raises_at_any_meeting_of_the_ranks(tmp_path, action):
    def job():
        save("ckpt", 1)
        for meeting in range(100):

            def fault(team, *_, meeting=meeting):
                if team.rank == 1 and team._rounds == meeting:
                    explode()

            undo = before(StoreTeam, "_gather", fault)
            try:
                save("ckpt", 1) if action == "save" else loaded_step("ckpt")
                return meeting
            except sharded_ckpt.CheckpointError as error:
                assert "on rank 1" in str(error)
            undo()
            assert loaded_step("ckpt") == 1

    assert the_same(ranks.run(2, job, cwds=nodes(tmp_path, *"ab"))) > 8


@pytest.mark.parametrize(
    "sign", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)], ids=["dies", "is stopped"]
)
@pytest.mark.slow
def test_a_rank_that_dies_or_is_stopped_in_any_phase_is_named_in_time(tmp_path, sign):
    def fault(*_):
        os.kill(os.getpid(), sign)

    def case(phase, victim):
        results = ranks.run(3, fail_in, phase, victim, fault, tmp_path / f"{phase} {victim}", may_die=[victim])
        messages, seconds = zip(*(result for rank, result in enumerate(results) if rank != victim), strict=True)
        assert f"rank {victim}" in the_same(messages) and max(seconds) < LATEST, (phase, messages, seconds)

    # Rank 0 takes the store with it.
    cases = [*((phase, 1) for phase in PHASES), ("save: writing", 0), ("load: sending", 0)]
    with ThreadPoolExecutor(4) as pool:  # most of each case is waiting
        list(pool.map(case, *zip(*cases, strict=True)))


def test_rank_0_is_named_if_it_dies_while_two_others_connect(tmp_path):
    def job():
        rank, gone = dist.get_rank(), tmp_path / "gone"
        team = assembly.form_team("load", {"timeout": 60})
        team._tick = 3  # as with thousands of ranks, the store is looked at only now and then

        def connect(*_):
            (tmp_path / f"connecting {rank}").touch()
            while not gone.exists():
                time.sleep(0.01)
            time.sleep(0.3)
            raise RuntimeError("Connection reset by peer")

        def meet():
            with team.guarded():
                team.begin()
                while rank == 0:
                    if len(list(tmp_path.glob("connecting*"))) == 2:
                        gone.touch()
                        os.kill(os.getpid(), signal.SIGKILL)
                    time.sleep(0.01)
                Link(team, "test", 1, 2)

        dist.ProcessGroupGloo = connect
        return error_of(meet)

    assert "Check that rank 0 is still running" in the_same(ranks.run(3, job, may_die=[0])[1:])


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_arrives_gets_a_warning_then_an_error_and_the_next_save_works(tmp_path, absent):
    def job():
        state, outcome = state_at(1), None
        dist.barrier()
        if dist.get_rank() != absent:
            with our_warnings() as said:
                outcome = error_of(sharded_ckpt.save, tmp_path, state, timeout=TIMEOUT), said
        dist.barrier()
        assert not os.listdir(tmp_path)
        save(tmp_path, 2, timeout=30)
        assert loaded_step(tmp_path) == 2
        return outcome

    outcomes = [each for each in ranks.run(3, job) if each]
    assert f"rank {absent} did not arrive" in the_same([message for message, _ in outcomes])
    assert f"Still waiting for rank {absent}" in outcomes[0][1][0]


def test_a_rank_that_arrives_too_late_is_not_paired_with_the_next_save(tmp_path):
    def job():
        first, second = state_at(1), state_at(2)
        sharded_ckpt.latest(tmp_path)
        while dist.get_rank() == 1 and not os.path.exists("gave up"):
            time.sleep(0.05)
        message = error_of(sharded_ckpt.save, tmp_path, first, timeout=1)
        open("gave up", "w").close()
        sharded_ckpt.save(tmp_path, second)
        return message, loaded_step(tmp_path)

    message, step = the_same(ranks.run(2, job))
    assert "rank 1 did not arrive" in message and step == 2


def test_ranks_that_make_different_calls_are_told(tmp_path):
    def job():
        return error_of(sharded_ckpt.load if dist.get_rank() else sharded_ckpt.save, tmp_path, state_at(1))

    assert "rank 1 asked to load instead" in the_same(ranks.run(2, job))


def test_a_slow_rank_that_makes_progress_is_no_error(tmp_path):
    rows = 100_000

    def job():
        state, timings = state_at(1, rows), []
        if dist.get_rank() == 1:
            before(local.FileWriter, "write", lambda *_: time.sleep(0.3))
            before(local.FileReader, "read_into", lambda *_: time.sleep(0.2))
        for call in (sharded_ckpt.save, sharded_ckpt.load):
            dist.barrier()
            started = time.monotonic()
            call(tmp_path, state, timeout=3, memory_budget="4MiB")
            timings.append(time.monotonic() - started)
        return min(timings)

    assert min(ranks.run(2, job)) > 3


def test_storage_that_hangs_for_every_rank_is_an_error(tmp_path):
    def job():
        state = state_at(1)
        before(local.FileWriter, "write", lambda *_: time.sleep(3600))
        dist.barrier()
        return error_of(sharded_ckpt.save, tmp_path, state, timeout=2)

    assert "storage has not answered" in the_same(ranks.run(2, job))


def test_only_the_ranks_of_the_given_group_take_part(tmp_path):
    def job():
        group = dist.new_group([1, 2])
        if dist.get_rank():
            state = {"rank": dist.get_rank()}
            sharded_ckpt.save(tmp_path, state, process_group=group)
            state["rank"] = None
            sharded_ckpt.load(tmp_path, state, process_group=group)
            return state["rank"]

    assert ranks.run(3, job) == [None, 1, 2]
