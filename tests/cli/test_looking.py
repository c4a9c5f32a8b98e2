"""inspect, verify, ls and diff."""

import fractions
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import sharded_ckpt
from tests.cli.running import as_json, cli, data_files, flip, refusal
from tests.storage.states import never_commit
from tests.support import ranks, training
from tests.support.compare import assert_identical


def save_on_nodes():
    import accelerate_ckpt
    from tests.support.accelerate_runs import Remembers, Run

    model = training.wrap(training.Net(), "fsdp2")
    sharded_ckpt.save("sharded", {"model": model, "own": torch.full((2,), dist.get_rank()), "step": 7})
    sharded_ckpt.save("positions", {"loader": {"position": dist.get_rank()}, "step": 7})
    run = Run("ddp")
    accelerate_ckpt.enable(run.accelerator)
    run.accelerator.register_for_checkpointing(Remembers(torch.full((999,), dist.get_rank())))
    run.train(range(2))
    run.accelerator.save_state("lone")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("nodes")
    ranks.run(3, save_on_nodes, cwds=[root / f"node{rank}" for rank in range(3)])
    return root


@pytest.fixture
def gather(saved, tmp_path):
    def copy(name, pattern=""):
        for rank in range(3):
            shutil.copytree(saved / f"node{rank}" / name, tmp_path / "all" / pattern.format(rank), dirs_exist_ok=True)
        return tmp_path / "all"

    return copy


@pytest.mark.parametrize("pattern", ["", "node{}", "node{}/step-7"])
@pytest.mark.parametrize(("name", "step"), [("sharded", 7), ("lone", 2)])
def test_node_folders_copied_to_one_place(gather, tmp_path, name, step, pattern):
    folder = gather(name, pattern)
    report = as_json("verify", folder)
    assert (report["damage"], report["notes"], report["files"]) == ([], [], 3 if name == "sharded" else 7)
    assert [(row["step"], row["complete"]) for row in as_json("ls", folder)["checkpoints"]] == [(step, True)]
    assert "Only rank 0's are used" in cli("export", folder, tmp_path / "all.pt").stderr
    report = as_json("diff", folder, tmp_path / "all.pt")
    assert report["identical"] and "Only rank 0's are used" in report["notes"][0]
    tree = torch.load(tmp_path / "all.pt", weights_only=False)
    if name == "sharded":
        assert_identical(dict(tree["model"]), dict(training.Net().state_dict()))
    assert not (tree["own"] if name == "sharded" else tree["custom_0"]["value"]).any()


def test_a_plain_value_that_differed_between_ranks_is_told_of(gather, tmp_path):
    folder = gather("positions")
    assert "its own loader. Only rank 0's" in cli("export", folder, tmp_path / "a.pt").stderr
    assert not cli("export", folder, tmp_path / "b.pt", "--entry", "step").stderr


def test_one_node_alone_is_incomplete(saved, tmp_path):
    damage = as_json("verify", saved / "node0/sharded", status=1)["damage"]
    assert len(damage) == 2 and all("is missing. It was written by rank" in each for each in damage)
    assert "copy every node's folder" in refusal("export", saved / "node0/sharded", tmp_path / "a.pt")
    assert "ranks 1-2" in as_json("verify", saved / "node0/lone")["notes"][0]


def test_inspect_needs_no_data_file(gather):
    folder = gather("sharded")
    for file in data_files(folder):
        file.unlink()
    report = as_json("inspect", folder)
    tensors = {each["name"]: each for each in report["tensors"]}
    assert report["world_size"] == 3 and tensors["own"]["per_rank"]
    embed = tensors["model.embed.weight"]
    assert [embed[key] for key in ("shape", "dtype", "bytes", "pieces", "split_dims")] == [
        [11, 6],
        "float32",
        264,
        3,
        [0],
    ]
    assert tensors["model.head.weight"]["tied_to"] == "model.embed.weight"
    assert [(each["name"], each["value"]) for each in report["entries"]] == [
        ("model", None),
        ("own", None),
        ("step", "7"),
    ]
    text = cli("inspect", folder).stdout
    assert "world size 3" in text and "3 pieces along dim 0" in text


def test_inspect_shows_the_small_values_of_another_tools_file(tmp_path):
    torch.save({"settings": {"betas": (0.9, 0.99)}, "nested": {"w": torch.ones(2)}}, tmp_path / "a.pt")
    entries = as_json("inspect", tmp_path / "a.pt")["entries"]
    assert [(each["value"], each["tensors"]) for each in entries] == [("{'betas': (0.9, 0.99)}", 0), (None, 1)]


def test_verify_lists_all_that_is_damaged(gather):
    folder = gather("sharded", "node{}")
    first, second, third = (data_files(folder / f"node{rank}")[0] for rank in range(3))
    flip(first, 0.9)
    second.write_bytes(second.read_bytes()[:-1])
    third.unlink()
    flip(folder / "node0/sharded_ckpt.json", 0.9)
    damage = as_json("verify", folder, status=1)["damage"]
    expected = [
        "node0/sharded_ckpt.json is damaged",
        f"{first} is damaged",
        f"{second} is damaged",
        f"{third.name} is missing",
    ]
    assert [part in line for part, line in zip(expected, damage, strict=True)] == [True] * 4


def test_a_file_that_cannot_be_read_is_not_called_damaged(gather):
    first, second, *_ = data_files(folder := gather("sharded"))
    first.unlink()
    first.symlink_to(first.name)  # an I/O error, for root too
    report = as_json("verify", folder, status=2)
    assert (report["ok"], report["damage"], [first.name in each for each in report["unchecked"]]) == (False, [], [True])
    flip(second, 0.9)
    text = cli("verify", folder, status=1).stdout
    assert "1 problem(s)" in text and "1 part(s) could not be read" in text


def test_verify_checks_each_ranks_supplement(gather):
    folder = gather("lone")
    one, two = sorted(path for path in folder.iterdir() if path.is_dir())
    flip(data_files(one)[0])
    (two / "sharded_ckpt.json").unlink()
    damage = as_json("verify", folder, status=1)["damage"]
    assert len(damage) == 2 and "rank 2's own values are lost" in damage[0] and "fail their checksum" in damage[1]
    assert ranks.error_of(sharded_ckpt.verify, folder).endswith("\n".join(damage))


def test_verify_says_what_another_format_lets_it_check(tmp_path):
    weights = {"a.weight": torch.rand(4000), "b.weight": torch.rand(4000)}
    save_file(weights, tmp_path / "w.safetensors")
    torch.save(weights, tmp_path / "w.pt")
    assert "no checksums for 2 tensor(s)" in cli("verify", tmp_path / "w.safetensors").stdout
    assert "each tensor's CRC" in cli("verify", tmp_path / "w.pt").stdout
    flip(tmp_path / "w.pt", 0.25)
    flip(tmp_path / "w.pt", 0.75)
    assert len(as_json("verify", tmp_path / "w.pt", status=1)["damage"]) == 2
    (tmp_path / "w.safetensors").write_bytes((tmp_path / "w.safetensors").read_bytes()[:-9])
    assert "truncated" in cli("verify", tmp_path / "w.safetensors", status=1).stdout


def test_damage_is_told_from_a_mistake_whatever_the_wording(tmp_path):
    assert "does not exist" in refusal("verify", tmp_path / "a is damaged: b is truncated")
    sharded_ckpt.save(tmp_path / "ours", {"step": 1})
    flip(tmp_path / "ours/sharded_ckpt.json")
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/__0_0.distcp").touch()
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/model.safetensors.index.json").write_text('{"weight_map": {"w": "lost.safetensors"}}')
    for name in ("ours", "dcp", "hf"):
        assert len(as_json("verify", tmp_path / name, status=1)["damage"]) == 1
    assert [row["complete"] for row in as_json("ls", tmp_path)["checkpoints"]] == [False] * 3


def test_ls_is_in_save_order_and_marks_what_is_incomplete(tmp_path):
    for name, state in {"z": {"step": 30}, "b": {"global_step": torch.tensor(10)}, "lost": {}, "killed": {}}.items():
        sharded_ckpt.save(tmp_path / name, state | {"w": torch.ones(3)})
    data_files(tmp_path / "lost")[0].unlink()
    never_commit(tmp_path / "killed")
    torch.save({"step": 5}, tmp_path / "old.pt")
    (tmp_path / "logs").mkdir()
    rows = as_json("ls", tmp_path)["checkpoints"]
    assert [(row["name"], row["step"], row["complete"]) for row in rows] == [
        ("old.pt", 5, True),
        ("z", 30, True),
        ("b", 10, True),
        ("lost", None, False),
        ("killed", None, False),
    ]
    assert rows[1]["bytes"] == data_files(tmp_path / "z")[0].stat().st_size
    assert cli("ls", tmp_path).stdout.splitlines()[2].split()[:2] == ["z", "30"]
    assert "stopped before" in as_json("verify", tmp_path / "killed", status=1)["damage"][0]
    assert "sharded-ckpt ls" in refusal("verify", tmp_path / "logs")
    assert "no checkpoints here" in cli("ls", tmp_path / "logs").stdout
    (tmp_path / "notes.txt").write_text("mine")
    assert "is a file, and no checkpoint" in refusal("ls", tmp_path / "notes.txt")


def test_ls_takes_a_stock_accelerate_folder_as_one_checkpoint(tmp_path):
    def save():
        from tests.support.accelerate_runs import Run

        run = Run("ddp")
        run.train(range(2))
        run.accelerator.save_state(tmp_path / "stock")

    ranks.run(1, save)
    for folder, name in ((tmp_path, "stock"), (tmp_path / "stock", ".")):
        (row,) = as_json("ls", folder)["checkpoints"]
        assert (row["name"], row["step"], row["format"], row["complete"]) == (name, 2, "an Accelerate folder", True)
    (tmp_path / "stock/optimizer.bin").write_bytes((tmp_path / "stock/optimizer.bin").read_bytes()[:-99])
    assert not as_json("ls", tmp_path)["checkpoints"][0]["complete"]


def test_diff_reports_each_kind_of_difference(tmp_path):
    nan, big = float("nan"), 2**60
    same = {"same": torch.tensor([nan, 1.0]), "betas": (0.9, 0.99), "nan": nan}
    moved = torch.zeros(300, 40)
    a = {"w": moved.clone(), "shape": torch.ones(2), "cast": torch.ones(2), "int": torch.tensor(big), "lr": 1, "a": 0}
    moved[7, 7], moved[299, 39] = 0.5, -2.5
    b = {
        "w": moved,
        "shape": torch.ones(3),
        "cast": torch.ones(2).half(),
        "int": torch.tensor(big + 3),
        "lr": 2,
        "b": 0,
    }
    sharded_ckpt.save(tmp_path / "a", a | same)
    torch.save(b | same, tmp_path / "b.pt")
    report = as_json("diff", tmp_path / "a", tmp_path / "b.pt", "--memory-budget", "8KiB", status=1)
    found = {
        each["name"]: (each["kind"], each.get("elements"), each.get("max_abs_diff")) for each in report["differences"]
    }
    assert found == {
        "w": ("values", 2, 2.5),
        "shape": ("shape", None, None),
        "cast": ("dtype", 0, 0),
        "int": ("values", 1, 3),
        "lr": ("value", None, None),
    }
    assert (report["only_in_a"], report["only_in_b"]) == (["a"], ["b"])
    assert "largest difference is 2.5, in w" in cli("diff", tmp_path / "a", tmp_path / "b.pt", status=1).stdout
    torch.save({"same": torch.ones(2)}, tmp_path / "c.pt")
    report = as_json("diff", tmp_path / "a", tmp_path / "c.pt", "--entry", "same", status=1)
    assert report["largest"] == {"name": "same", "max_abs_diff": "nan"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex128", "uint8", "int64", "float8_e5m2"])
def test_diff_counts_and_measures_in_any_dtype(tmp_path, dtype):
    a, b = (torch.tensor(each).to(getattr(torch, dtype)) for each in ([1, 2, 3], [1, 8, 2]))
    torch.save({"same": a, "mixed": a}, tmp_path / "a.pt")
    torch.save({"same": b, "mixed": torch.tensor([1.0, 8.0, 2.0])}, tmp_path / "b.pt")
    found = as_json("diff", tmp_path / "a.pt", tmp_path / "b.pt", status=1)["differences"]
    assert [(each["elements"], each["max_abs_diff"]) for each in found] == [(2, 6)] * 2


@pytest.mark.filterwarnings("ignore:.*weights_only")
@pytest.mark.parametrize("name", ["ours", "theirs.pt"])
def test_pickles_need_trust_only_where_they_are_built(tmp_path, name):
    path, state = tmp_path / name, {"model": {"w": torch.ones(2)}, "ratio": fractions.Fraction(1, 3), "step": 4}
    sharded_ckpt.save(path, state) if name == "ours" else torch.save(state, path)
    assert ("not read" if name == "ours" else "pickled fractions.Fraction") in cli("inspect", path).stdout
    assert as_json("verify", path)["ok"] and as_json("ls", tmp_path)["checkpoints"][0]["step"] == 4
    cli("export", path, tmp_path / "w.safetensors")
    for arguments in (("diff", path, path), ("export", path, tmp_path / "all.pt")):
        message = refusal(*arguments)
        assert "fractions.Fraction" in message and "--trust" in message
        said = cli(*arguments, "--trust").stderr
    assert "takes weights_only=False" in said
    assert_identical(torch.load(tmp_path / "all.pt", weights_only=False), state)


def test_names_are_printed_as_text(tmp_path):
    name, shown = "[red]x[/red]:smile:\x1b[2J\n\x9b\u202e", r"[red]x[/red]:smile:\x1b[2J\n\x9b\u202e"
    odd = tmp_path / "[bold]\x1b[1m"
    sharded_ckpt.save(odd, {name: torch.ones(2)})
    sharded_ckpt.save(tmp_path / "b", {name: torch.zeros(2)})
    texts = [cli("inspect", odd).stdout, cli("diff", odd, tmp_path / "b", status=1).stdout]
    texts.append(refusal("export", odd, tmp_path / "a.pt", "--entry", "nope"))
    flip(data_files(odd)[0], 0.9)
    texts.append(cli("verify", odd, status=1).stdout)
    assert all(r"[bold]\x1b[1m" in text and text.replace("\n", "").isprintable() for text in texts)
    assert all(shown in text for text in texts[:3])
    assert r"[bold]\x1b[1m" in cli("ls", tmp_path).stdout
    assert as_json("inspect", odd)["tensors"][0]["name"] == name


def test_every_command_takes_urls(bucket, tmp_path):
    settings = ("--storage-option", 'client_kwargs={"region_name": "us-east-1"}')
    for key in ("endpoint_url", "key", "secret"):
        settings += ("--storage-option", f"{key}={bucket.options[key]}")
    url = f"{bucket.url}/run/a"
    sharded_ckpt.save(url, {"model": training.Net(), "step": 2}, storage_options=bucket.options)
    assert as_json("verify", url, *settings)["ok"] and as_json("inspect", url, *settings)["tensors"]
    assert [row["step"] for row in as_json("ls", f"{bucket.url}/run", *settings)["checkpoints"]] == [2]
    for name, *rest in (("a.pt",), ("a.safetensors",), ("hf", "--format", "hf"), ("dcp", "--format", "dcp")):
        cli("export", url, f"{bucket.url}/{name}", *rest, *settings)
        assert "--force" in refusal("export", url, f"{bucket.url}/{name}", *rest, *settings)
        cli("export", url, f"{bucket.url}/{name}", *rest, *settings, "--force")
        cli("diff", url, f"{bucket.url}/{name}", "--entry", "model", *settings)
