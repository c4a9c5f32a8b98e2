"""Real torchrec: DistributedModelParallel with its fused optimizer, under each sharding plan."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_ckpt
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import torchrec_on_cpu
from tests.support.training import mean_over_ranks, rank_and_size

ROWS, WIDTH, BATCH = {"users": 13, "films": 7}, 8, 12
USERS = "tables.embedding_bags.users.weight"


class Recommender(nn.Module):
    def __init__(self, seed, pooled=True):
        import torchrec

        super().__init__()
        torch.manual_seed(seed)
        config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
        collection = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
        self.top = nn.Linear(2 * WIDTH, 1)
        self.tables = collection(
            [
                config(name=name, num_embeddings=rows, embedding_dim=WIDTH, feature_names=[name])
                for name, rows in ROWS.items()
            ]
        )

    def forward(self, features, labels):
        found = self.tables(features)
        found = found.wait() if hasattr(found, "wait") else found
        vectors = [found[name] for name in ROWS]
        vectors = [each if torch.is_tensor(each) else each.values() for each in vectors]
        return nn.functional.mse_loss(self.top(torch.cat(vectors, 1)).squeeze(1), labels)


def batch(step):
    from torchrec import KeyedJaggedTensor

    (rank, size), generator = rank_and_size(), torch.Generator().manual_seed(step)
    ids = [torch.randint(rows, (BATCH,), generator=generator)[rank::size] for rows in ROWS.values()]
    lengths = torch.ones(2 * BATCH // size, dtype=torch.int32)
    features = KeyedJaggedTensor.from_lengths_sync(list(ROWS), torch.cat(ids), lengths)
    return features, torch.randn(BATCH, generator=generator)[rank::size]


def placement(kind):
    from torchrec.distributed import sharding_plan as plans

    last = dist.get_world_size() - 1
    return {
        "table": lambda: plans.table_wise(rank=last),
        "table-dense": lambda: plans.table_wise(rank=last, compute_kernel="dense"),
        "column": lambda: plans.column_wise(ranks=[last, 0]),
        "column-on-one-rank": lambda: plans.column_wise(ranks=[last, last]),
        "row": plans.row_wise,
        "replicated": plans.data_parallel,
    }[kind]()


def local_shards(value):
    if hasattr(value, "to_local"):
        return zip(value.to_local().local_offsets(), value.to_local().local_shards(), strict=False)
    return [(shard.metadata.shard_offsets, shard.tensor) for shard in value.local_shards()]


class Run:
    """Tables that a fused kernel does not update get a torch optimizer of the same kind. `plain` has no torchrec."""

    def __init__(self, kind, algorithm, seed, *, combined=False, pooled=True, output_dtensor=False):
        from torchrec.optim import RowWiseAdagrad
        from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
        from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
        from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

        optimizer = {"adagrad": torch.optim.Adagrad, "rowwise": RowWiseAdagrad, "sgd": torch.optim.SGD}[algorithm]
        settings = {"lr": 0.1} if algorithm == "sgd" else {"lr": 0.1, "eps": 1e-8}
        self.model = Recommender(seed, pooled)
        if kind not in ("replicated", "table-dense", "plain"):
            apply_optimizer_in_backward(optimizer, self.model.tables.parameters(), settings)
        if kind == "plain":
            self.model = nn.parallel.DistributedDataParallel(self.model)
            self.optimizers = {"fused": optimizer(self.model.module.tables.parameters(), **settings)}
            self.optimizers["top"] = torch.optim.Adam(self.model.module.top.parameters(), lr=0.05)
            return
        self.model = torchrec_on_cpu(self.model, {name: placement(kind) for name in ROWS}, output_dtensor)
        assert type(self.model.module.tables).__name__.startswith("ShardedEmbedding")
        named = dict(self.model.named_parameters())
        top = {name: each for name, each in named.items() if name.startswith("top")}
        unfused = {name: named[name] for name in named if name not in top and kind in ("replicated", "table-dense")}
        self.optimizers = {
            "fused": self.model.fused_optimizer,
            "top": KeyedOptimizerWrapper(top, lambda each: torch.optim.Adam(each, lr=0.05)),
        }
        if unfused:
            wrapped = KeyedOptimizerWrapper(unfused, lambda each: optimizer(each, **settings))
            self.optimizers["top"] = CombinedOptimizer([self.optimizers["top"], wrapped])
        if combined:
            stages = [WarmupStage(policy=WarmupPolicy.LINEAR, max_iters=10, value=0.1)]
            self.optimizers = {"all": WarmupOptimizer(CombinedOptimizer(list(self.optimizers.values())), stages)}

    @property
    def state(self):
        return {"model": self.model, **self.optimizers}

    def train(self, steps):
        losses = []
        for step in steps:
            loss = self.model(*batch(step))
            loss.backward()
            for optimizer in self.optimizers.values():
                optimizer.step()
                optimizer.zero_grad()
            losses.append(mean_over_ranks(loss))
        return losses

    def weights(self):
        """Gathered by torch."""
        found = {}
        for name, value in self.model.state_dict().items():
            if type(value) is not torch.Tensor:
                whole = torch.zeros(value.size())
                for (row, column), shard in local_shards(value):
                    whole[row : row + shard.shape[0], column : column + shard.shape[1]] = shard
                dist.all_reduce(value := whole)
            found[name.removeprefix("module.")] = value.detach().clone()
        return found


# Algorithm, the plan that saves, the plans that resume, and other arguments of Run.
CASES = [
    ("adagrad", "row", ["table", "column", "column-on-one-rank", "row", "replicated", "table-dense", "plain"], {}),
    ("adagrad", "table", ["row"], {}),
    ("adagrad", "column-on-one-rank", ["row"], {}),
    ("adagrad", "replicated", ["row", "column"], {}),
    ("adagrad", "table-dense", ["row"], {}),
    ("rowwise", "row", ["table", "replicated"], {}),
    ("rowwise", "replicated", ["row"], {}),
    ("rowwise", "column", ["column"], {}),
    ("adagrad", "row", ["column"], {"output_dtensor": True}),
    ("sgd", "row", ["replicated", "column"], {}),
    ("adagrad", "row", ["table", "replicated"], {"combined": True}),
    ("adagrad", "row", ["table"], {"pooled": False}),
]


def save_cases(folder):
    assert dist.get_world_size() == 2
    results = []
    for number, (algorithm, kind, _, options) in enumerate(CASES):
        run = Run(kind, algorithm, 0, **options)
        run.train(range(3))
        sharded_ckpt.save(folder / str(number), run.state)
        results.append((run.weights(), run.train(range(3, 7))))
    return results


def resume_cases(folder):
    assert dist.get_world_size() == 3
    results = {}
    for number, (algorithm, _, targets, options) in enumerate(CASES):
        for kind in targets:
            run = Run(kind, algorithm, 1, **options)
            report = sharded_ckpt.load(folder / str(number), run.state)
            results[number, kind] = report, run.weights(), run.train(range(3, 7))

    columns = folder / str(CASES.index(("rowwise", "column", ["column"], {})))
    run = Run("table", "rowwise", 1)
    notes = sharded_ckpt.load(columns, run.state).not_carried
    sharded_ckpt.save(folder / "merged", run.state)
    wrong_kinds = [
        ranks.error_of(sharded_ckpt.load, columns, Run(kind, "adagrad", 1).state) for kind in ("row", "replicated")
    ]
    return results, (columns, notes), wrong_kinds


@pytest.mark.slow
def test_tables_and_their_optimizer_state_move_between_plans(tmp_path, subtests):
    saved, _ = ranks.run(2, save_cases, tmp_path, timeout=400)
    results, (columns, notes), wrong_kinds = ranks.run(3, resume_cases, tmp_path, timeout=400)[0]
    for (number, kind), (report, weights, losses) in results.items():
        with subtests.test(saved=CASES[number][:2], resumed=kind, **CASES[number][3]):
            assert_identical(weights, saved[number][0])
            assert_identical(dict(sharded_ckpt.read(tmp_path / str(number))["model"]), saved[number][0])
            assert losses == pytest.approx(saved[number][1], rel=1e-4)
            assert (report.missing, report.unexpected, report.cast, report.not_carried) == ([], [], [], [])

    # Row-wise state has a copy for each column shard.
    before, after = (sharded_ckpt.read(path)["fused"]["state"][USERS] for path in (columns, tmp_path / "merged"))
    assert_identical(after["users.momentum1"], before["users.momentum1"].view(2, ROWS["users"]).mean(0))
    assert "2 column shard(s) and now has 1" in notes[0]
    assert all("users" in message and "Nothing was changed" in message for message in wrong_kinds)


def save_to_own_paths_and_load(folder):
    """The last rank holds both tables, so rank 0's fused optimizer is empty."""
    run = Run("table", "rowwise", 0)
    assert len(run.optimizers["fused"].state) == 2 * dist.get_rank()
    run.train(range(3))
    path = folder / f"rank{dist.get_rank()}"
    with ranks.our_warnings() as warned:
        sharded_ckpt.save(path, run.state)
    weights, expected = run.weights(), run.train(range(3, 6))

    fresh = Run("table", "rowwise", 1)
    sharded_ckpt.load(path, {"fused": fresh.optimizers["fused"]})  # by its own keys, with no model
    sharded_ckpt.load(path, {"model": fresh.model, "top": fresh.optimizers["top"]})
    assert fresh.train(range(3, 6)) == expected
    return weights, warned


def test_a_rank_with_no_table_and_its_own_path(tmp_path):
    (weights, warned), _ = ranks.run(2, save_to_own_paths_and_load, tmp_path, timeout=300)
    assert [path.name for path in tmp_path.iterdir()] == ["rank0"]
    assert any("rank0" in message and "rank1" in message for message in warned), warned
    tree = sharded_ckpt.read(tmp_path / "rank0")
    assert_identical(dict(tree["model"]), weights)
    assert tree["fused"]["state"][USERS]["users.momentum1"].shape == (ROWS["users"],)
