"""Nothing is skipped twice, and a plain Accelerate loader that is never asked to skip is stock's."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import accelerate_ckpt
import sharded_ckpt
from tests.data.hosts import Leg, Task, with_accelerate, with_lightning
from tests.data.loaders import SAMPLES, Numbers
from tests.support import ranks
from tests.support.accelerate_runs import accelerator_for
from tests.support.ranks import our_warnings


@pytest.mark.parametrize("size", [1, 2])
def test_an_accelerate_script_may_skip_by_hand_or_leave_it_to_a_stateful_loader(tmp_path, size):
    def job():
        for kind, skipping in (("shuffled", "by hand"), ("shuffled stateful", "never")):
            leg = Leg(f"{tmp_path}/{kind}", kind, 4, 2, noise=True)
            whole = with_accelerate(replace(leg, saves_all=True))
            for step in (1, 2):
                assert with_accelerate(replace(leg, resume=step), skipping) == whole[step:], (kind, step)

    ranks.run(size, job)


@pytest.mark.parametrize("size", [1, 2])
def test_a_plain_accelerate_loader_that_is_not_asked_to_skip_gives_what_stock_gives(tmp_path, size):
    def leg(is_on, resumes):
        torch.manual_seed(0)
        accelerator = accelerator_for("ddp")
        if is_on:
            accelerate_ckpt.enable(accelerator)
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(SAMPLES), 4, shuffle=True))
        if resumes:
            accelerator.load_state(tmp_path / str(is_on))
        seen = []
        for batch in loader:
            accelerator.backward(model(batch[:, None].float()).sum())
            seen.append(batch.tolist())
            if len(seen) == 2 and not resumes:
                accelerator.save_state(tmp_path / str(is_on))
        accelerator.wait_for_everyone()
        return seen

    for stock, ours in ranks.run(size, lambda: [[leg(is_on, False), leg(is_on, True)] for is_on in (False, True)]):
        assert ours == stock


def test_skip_first_batches_skips_more_if_asked_and_gives_a_loader(tmp_path):
    def job():
        def prepared():
            accelerate_ckpt.enable(accelerator := accelerator_for("ddp"))
            return accelerator, accelerator.prepare(DataLoader(range(12), 2))

        accelerator, loader = prepared()
        for batch in accelerator.skip_first_batches(loader, 1):
            if batch[0] == 4:
                accelerator.save_state(tmp_path)
        firsts = {}
        for asked in (0, 3, 4):
            accelerator, loader = prepared()
            accelerator.load_state(tmp_path)
            rest = accelerator.skip_first_batches(loader, asked)
            assert isinstance(rest, DataLoader)
            firsts[asked] = len(rest), [int(batch[0]) for batch in rest], len(list(loader))
        assert len(pickle.dumps(loader))
        return firsts

    assert ranks.run(1, job) == [{0: (3, [6, 8, 10], 6), 3: (3, [6, 8, 10], 6), 4: (2, [8, 10], 6)}]


class FromConsumed(Sampler):
    """The script tells it how many samples it has had, as Megatron's is told."""

    def __init__(self, consumed):
        self.consumed = consumed

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return iter(range(self.consumed, SAMPLES))


@pytest.mark.parametrize("way", ["sampler", "dataset", "stream"])
def test_a_lightning_script_that_positions_its_own_data_is_left_to_it(tmp_path, way):
    class Rest(torch.utils.data.IterableDataset):
        def __init__(self, consumed):
            self.numbers = range(consumed, SAMPLES)

        def __iter__(self):
            return ({"x": float(each)} for each in self.numbers)

    class Positions(Task):
        def train_dataloader(self):
            consumed = 2 * (self.leg.resume or 0)
            if way == "sampler":
                return DataLoader(Numbers(), 2, sampler=FromConsumed(consumed))
            return DataLoader(Subset(Numbers(), range(consumed, SAMPLES)) if way == "dataset" else Rest(consumed), 2)

    def job():
        leg = Leg(str(tmp_path), epochs=1)
        legs = (replace(leg, steps=3), replace(leg, resume=3, steps=4), replace(leg, resume=7))
        return [sample for each in legs for step in with_lightning(each, Positions) for sample in step.samples]

    assert ranks.run(1, job) == [list(range(SAMPLES))]


def distributed(kind=StatefulDataLoader):
    return kind(range(12), batch_size=2, sampler=DistributedSampler(range(12), 1, 0))


def test_a_bare_loop_may_also_load_the_loaders_own_state_or_go_on_to_the_next_epoch(tmp_path):
    loader = distributed()
    iterator = iter(loader)
    whole = [next(iterator).tolist(), next(iterator).tolist()]
    sharded_ckpt.save(tmp_path, {"loader": loader, "own": loader.state_dict()})
    whole += [each.tolist() for each in iterator]

    sharded_ckpt.load(tmp_path, state := {"loader": distributed(), "own": None})
    state["loader"].load_state_dict(state["own"])
    assert [each.tolist() for each in state["loader"]] == whole[2:]

    sharded_ckpt.load(tmp_path, {"loader": (loader := distributed())})
    loader.sampler.set_epoch(1)
    assert len(list(loader)) == 6


def test_stock_resumes_from_the_own_state_of_a_loader_that_we_have_resumed(tmp_path):
    loader = distributed()
    whole = [each.tolist() for each in distributed()]
    for _ in range(2):
        next(iterator := iter(loader)), next(iterator)
        sharded_ckpt.save(tmp_path / "a.pt", {"loader": loader}, portable=True)
        sharded_ckpt.load(tmp_path / "a.pt", {"loader": (loader := distributed())})
    (stock := distributed()).load_state_dict(torch.load(tmp_path / "a.pt")["loader"])
    assert [each.tolist() for each in stock] == whole[4:]


def test_a_tracked_loader_is_copied_as_a_plain_one_and_its_first_save_outside_a_loop_says_so(tmp_path):
    loader = distributed(DataLoader)
    with our_warnings() as said:
        for _ in range(2):
            sharded_ckpt.save(tmp_path, {"loader": loader})
    assert ["between two epochs" in each for each in said] == [True]
    for other in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert (type(other), len(list(other))) == (DataLoader, 6)


@pytest.mark.parametrize("uses_accelerates_backward", [False, True])
def test_a_batch_that_is_saved_before_it_is_trained_on_comes_again(tmp_path, uses_accelerates_backward):
    def leg(first):
        accelerate_ckpt.enable(accelerator := accelerator_for("ddp"))
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(6), 1))
        if first:
            accelerator.load_state(tmp_path / str(first))
        seen = []
        for batch in accelerator.skip_first_batches(loader, first):
            if not first:
                accelerator.save_state(tmp_path / str(len(seen)))
            (accelerator.backward if uses_accelerates_backward else torch.Tensor.backward)(model(batch.float()).sum())
            seen.append(int(batch))
        return seen

    firsts = [0, 2, 5] if uses_accelerates_backward else [0, 2]
    assert ranks.run(1, lambda: list(map(leg, firsts))) == [[list(range(first, 6)) for first in firsts]]


def test_a_position_that_rank_0_saved_alone_serves_every_rank(tmp_path):
    def leg(resumes):
        torch.manual_seed(resumes)
        accelerate_ckpt.enable(accelerator := accelerator_for("ddp"))
        _, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(SAMPLES), 4, shuffle=True))
        if resumes:
            accelerator.load_state(tmp_path)
        seen = []
        for batch in accelerator.skip_first_batches(loader, 2 * resumes):
            seen.append(batch.tolist())
            if len(seen) == 2 and not resumes and accelerator.is_main_process:
                accelerator.save_state(tmp_path)
        return seen

    whole = ranks.run(2, leg, 0)
    assert ranks.run(2, leg, 1) == [each[2:] for each in whole]


def test_following_a_loader_changes_nothing_even_if_its_length_draws_or_raises(tmp_path):
    class Awkward:
        sampler, batch_size = DistributedSampler(range(4), 1, 0), 2

        def __len__(self):
            torch.rand(())
            raise OverflowError

        def __iter__(self):
            return iter(torch.randperm(4).view(2, 2).tolist())

    def epochs(saves):
        torch.manual_seed(0)
        loader, seen = DataLoader(range(4), batch_sampler=Awkward()), []
        for _ in range(3):
            for batch in loader:
                seen.append(batch.tolist())
                if saves:
                    sharded_ckpt.save(tmp_path, {"loader": loader})
        return seen, torch.rand(()).item()

    assert epochs(saves=True) == epochs(saves=False)
