"""The device paths, on a simulated GPU. Each test of a wait also runs without that wait, and must then go wrong."""

import threading
import types
import zipfile

import pytest
import torch

import sharded_ckpt
from sharded_ckpt.adapters.random_streams import GlobalStreams
from sharded_ckpt.loading import schedule
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.saving import capture, inventory, stage
from sharded_ckpt.saving import saver as saving
from sharded_ckpt.state.marks import Marks
from tests.storage.states import before
from tests.support import ranks
from tests.support.device import Device
from tests.support.training import Net, wrap

MIB = 2**20


def save_after_a_kernel(device, path):
    weights = device.put(torch.zeros(64, 64))
    device.later(lambda: weights.fill_(1))
    sharded_ckpt.save(path, {"weights": weights, "strided": weights.T[::2]})
    return all((each == 1).all() for each in sharded_ckpt.read(path).values())


def train_on_after_a_background_save(device, path):
    weights = device.put(torch.ones(64, 64))
    pending = sharded_ckpt.save_async(path, {"weights": weights})
    weights.fill_(2)
    pending.wait()
    return bool((sharded_ckpt.read(path)["weights"] == 1).all())


def compute_after_a_load(device, path):
    sharded_ckpt.save(path, {"weights": torch.ones(512, 512)})
    weights = device.put(torch.zeros(512, 512)).T
    sharded_ckpt.load(path, {"weights": weights}, read_from="rank0", memory_budget="1MiB")
    return bool((weights == 1).all())


@pytest.mark.parametrize(
    ("scenario", "waiter"),
    [(save_after_a_kernel, capture), (train_on_after_a_background_save, stage), (compute_after_a_load, schedule)],
)
def test_each_wait_for_the_device_is_there_and_is_needed(tmp_path, scenario, waiter):
    name = waiter.__name__

    def job():
        import sys

        device = Device()
        is_right = scenario(device, tmp_path / "with")
        sys.modules[name].synchronize = lambda tensors: None
        saving.saver.release_memory()
        return is_right, scenario(device, tmp_path / "without")

    assert ranks.run(2, job) == [(True, False)] * 2


def test_pinned_memory_follows_the_state_and_is_given_back(tmp_path):
    def job():
        device, pinned = Device(), []
        for size in (9, 27, 3):
            sharded_ckpt.save_async(tmp_path, {"weights": device.put(torch.ones(size * MIB // 4))}).wait()
            pinned.append(round(sum(device.pinned.values()) / MIB))
        sharded_ckpt.Checkpointer(tmp_path / "run").close()
        return pinned, device.pinned

    assert ranks.run(1, job) == [([10, 28, 4], {})]


def test_saves_and_loads_go_on_unpinned(tmp_path):
    def job():
        device = Device(pinning_limit=0)
        saved, live = (device.put(torch.full((MIB,), each)) for each in (1.0, 0.0))
        with ranks.our_warnings() as said:
            sharded_ckpt.save_async(tmp_path, {"weights": saved}).wait()
            sharded_ckpt.load(tmp_path, {"weights": live})
        assert torch.equal(live, saved) and len(said) == 1 and "could not be pinned" in said[0]

    ranks.run(1, job)


@pytest.mark.parametrize("keeps_what_it_is_given", [False, True])
def test_an_object_is_doubled_on_the_device_only_if_it_keeps_what_it_is_given(tmp_path, keeps_what_it_is_given):
    def job():
        device = Device()
        held = {"average": device.put(torch.zeros(MIB))}
        load = held.update if keeps_what_it_is_given else lambda state: held["average"].copy_(state["average"])
        sharded_ckpt.save(tmp_path, {"ema": {"average": torch.ones(MIB)}})
        sharded_ckpt.load(tmp_path, {"ema": types.SimpleNamespace(state_dict=held.copy, load_state_dict=load)})
        device.synchronize()
        assert held["average"].is_cuda and (held["average"] == 1).all()
        return len(device.tensors)

    assert ranks.run(1, job) == [1 + keeps_what_it_is_given]


def test_every_device_gets_its_stream_back_and_a_ranks_own_follows_it(tmp_path):
    def job():
        generators, current = [torch.Generator().manual_seed(each) for each in range(3)], [0]
        torch.accelerator.current_accelerator = lambda check_available: torch.device("cuda")
        vars(torch.cuda).update(
            is_initialized=lambda: True,
            current_device=lambda: 0,
            set_device=lambda device: None,
            device_count=lambda: 3,
            get_rng_state=lambda device=None: generators[current[0] if device is None else device].get_state(),
            set_rng_state=lambda state, device=None: generators[current[0] if device is None else device].set_state(
                state
            ),
        )
        sharded_ckpt.save(tmp_path, state := {"random": GlobalStreams()})
        draws = [[torch.rand((), generator=each).item() for each in generators]]
        for current[0] in (0, 2):
            sharded_ckpt.load(tmp_path, state)
            draws.append([torch.rand((), generator=each).item() for each in generators])
        return draws

    first, again, moved = ranks.run(1, job)[0]
    assert again == first and moved == [*first[:2], first[0]]


def test_an_overlapped_save_does_not_wait_for_the_device_behind_the_step(tmp_path):
    def job():
        device, model = Device(), torch.nn.Linear(64, 64)
        optimizer, saved = torch.optim.SGD(model.parameters(), lr=1), model.weight.detach().clone()
        for each in model.parameters():
            device.put(each).grad = torch.ones_like(each)
        pending = sharded_ckpt.save_async(tmp_path, {"model": model, "optimizer": optimizer}, overlap=True)
        waits = device.waits
        optimizer.step()
        pending.wait()
        assert device.waits == waits and torch.equal(sharded_ckpt.read(tmp_path)["model"]["weight"], saved)

    ranks.run(1, job)


def test_behind_training_a_save_stays_off_the_default_stream(tmp_path):
    """There it would wait for a collective that a peer joins only after `wait()`."""

    def job():
        model, seen = wrap(Net(), "ddp"), set()
        device, optimizer = Device(), torch.optim.SGD(model.parameters(), lr=1)
        for each in model.parameters():
            device.put(each)

        def note(name):
            if threading.current_thread().name == "ckpt-save":
                seen.add((name, device.is_on_default_stream()))

        before(Marks, "look", lambda *_: note("look"))
        before(inventory, "_fingerprint", lambda *_: note("fingerprint"))
        for _ in range(3):
            sharded_ckpt.save_async(tmp_path, {"model": model, "optimizer": optimizer}, overlap=True).wait()
        return seen

    assert ranks.run(2, job) == [{("look", False), ("fingerprint", False)}] * 2


@pytest.mark.parametrize("index", [0, 3])
def test_our_threads_take_their_callers_device_and_open_no_other(tmp_path, index):
    def job():
        current, working = {threading.current_thread(): index}, set()
        vars(torch.cuda).update(
            is_initialized=lambda: True,
            current_device=lambda: current.get(threading.current_thread(), 0),
            set_device=lambda device: current.update({threading.current_thread(): device}),
        )
        before(Team, "working", lambda team: working.add(torch.cuda.current_device()))
        sharded_ckpt.save(tmp_path, state := {"weights": torch.ones(4)})
        sharded_ckpt.load(tmp_path, state)
        return working, len(current) > 1

    assert ranks.run(1, job) == [({index}, index != 0)]


@pytest.mark.parametrize("layout", ["plain", "fsdp2"])
def test_as_on_stock_nothing_is_stored_for_the_gpu_if_the_weights_are_sharded(tmp_path, layout):
    def job():
        state = {"model": wrap(Net(), layout), "count": Device().put(torch.ones(()))}
        torch.serialization.location_tag = lambda storage: "cuda:0"
        sharded_ckpt.save(tmp_path / "file", state, portable=True)
        return capture.CapturedState({**state, "model": state["model"].state_dict()}, {}).devices()

    devices = ranks.run(1, job)[0]
    assert (b"cuda:0" in zipfile.ZipFile(tmp_path / "file").read("archive/data.pkl")) == (layout == "plain")
    assert devices == ({"count": "cuda:0"} if layout == "plain" else {})


def test_a_seed_that_cuda_has_put_off_does_not_undo_a_load(tmp_path):
    def job():
        generator, put_off = torch.Generator().manual_seed(1), []

        def get_state():
            while put_off:
                generator.manual_seed(put_off.pop())
            return generator.get_state()

        torch.accelerator.current_accelerator = lambda check_available: torch.device("cuda")
        vars(torch.cuda).update(
            is_initialized=lambda: True,
            current_device=lambda: 0,
            get_rng_state=get_state,
            set_rng_state=generator.set_state,
        )
        sharded_ckpt.save(tmp_path, state := {"random": GlobalStreams()})
        saved = get_state()
        put_off.append(2)
        sharded_ckpt.load(tmp_path, state)
        assert torch.equal(get_state(), saved)

    ranks.run(1, job)


def test_mps_is_waited_for_with_no_device(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.mps, "synchronize", lambda: calls.append("waited"))
    stage.synchronize([types.SimpleNamespace(is_cpu=False, device=torch.device("mps", 0))])
    assert calls == ["waited"]
