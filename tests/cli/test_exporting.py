"""What export refuses, and what it leaves behind."""

import os
import resource
import signal

import pytest
import torch
from safetensors.torch import load_file

import sharded_ckpt
from tests.cli.running import as_json, cli, data_files, flip, refusal
from tests.support import ranks, training
from tests.support.compare import assert_identical

TARGETS = [("a.pt",), ("a.ckpt",), ("a.safetensors",), ("hf", "--format", "hf"), ("dcp", "--format", "dcp")]


@pytest.fixture
def source(tmp_path):
    weights = {f"layer{index}.weight": torch.rand(512, 512) for index in range(3)}
    sharded_ckpt.save(tmp_path / "source", {"model": weights, "step": 1})
    return tmp_path / "source"


def files_in(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("target", TARGETS)
def test_a_failed_export_changes_nothing(source, tmp_path, target):
    name, *rest = target
    out, rest = tmp_path / "out", [*rest, "--memory-budget", "1MiB", "--max-shard-size", "1MB"]
    cli("export", source, out / name, *rest)
    before = files_in(out)
    assert "--force" in refusal("export", source, out / name, *rest)
    flip(data_files(source)[0], 0.9)
    assert "fail their checksum" in refusal("export", source, out / name, *rest, "--force")
    assert "fail their checksum" in refusal("export", source, out / f"new-{name}", *rest)
    assert files_in(out) == before


def test_a_write_that_fails_is_explained_and_leaves_nothing(source, tmp_path):
    def export():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        return [refusal("export", source, tmp_path / name, *rest) for name, *rest in TARGETS]

    assert all("File too large" in message for message in ranks.run(1, export, init=False)[0])
    assert list(tmp_path.iterdir()) == [source]


def test_force_replaces_an_earlier_export_and_spares_other_files(source, tmp_path):
    cli("export", source, tmp_path / "hf", "--format", "hf", "--max-shard-size", "1MB")
    (tmp_path / "hf/README.md").write_text("mine")
    cli("export", source, tmp_path / "hf", "--format", "hf", "--force")
    names = {path.name for path in (tmp_path / "hf").iterdir()}
    assert names == {"README.md", "model-00001-of-00001.safetensors", "model.safetensors.index.json"}
    assert as_json("diff", source, tmp_path / "hf", "--entry", "model")["identical"]
    assert "the checkpoint itself" in refusal("export", tmp_path / "hf", tmp_path / "hf", "--format", "hf", "--force")
    assert "the checkpoint itself" in refusal("export", source, data_files(source)[0], "--force")


def test_force_never_replaces_a_device_or_a_pipe(source, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.pt")
    assert "is a device or a pipe" in refusal("export", source, pipe, "--force")
    assert pipe.is_fifo()


def test_dtype_spares_optimizers_and_integers_and_tells_of_overflow(tmp_path):
    model = torch.nn.BatchNorm1d(2)
    optimizer = training.adamw(model.parameters())
    model(torch.rand(4, 2)).sum().backward()
    optimizer.step()
    model.running_var.fill_(1e6)
    sharded_ckpt.save(tmp_path / "a", {"model": model, "optimizer": optimizer, "best": torch.tensor(0.1)})
    said = cli("export", tmp_path / "a", tmp_path / "a.pt", "--dtype", "fp16").stderr
    assert "model.running_var are too large" in said
    tree, stored = torch.load(tmp_path / "a.pt"), sharded_ckpt.read(tmp_path / "a")
    assert [each.dtype for each in tree["model"].values()] == [torch.float16] * 4 + [torch.int64]
    assert_identical([tree["optimizer"], tree["best"]], [stored["optimizer"], stored["best"]])


def test_tied_step_counters_come_apart_in_a_lightning_file(tmp_path):
    step, weights = torch.tensor(3.0), {"a": torch.ones(2), "b": torch.ones(3)}
    optimizer = {"state": {"a": {"step": step}, "b": {"step": step}}, "param_groups": [{"params": ["b", "c", "a"]}]}
    sharded_ckpt.save(tmp_path / "a", {"model": weights, "optimizer": optimizer | {"deepspeed": {"global_steps": 3}}})
    assert "model's order, but as b, a" in cli("export", tmp_path / "a", tmp_path / "a.ckpt").stderr
    tree = torch.load(tmp_path / "a.ckpt")
    expected = {"state": {0: {"step": step}, 2: {"step": step}}, "param_groups": [{"params": [0, 1, 2]}]}
    assert_identical((tree["optimizer_states"], tree["global_step"]), ([expected], 3))
    assert len({each["step"].data_ptr() for each in tree["optimizer_states"][0]["state"].values()}) == 2


def test_a_nested_entry_of_another_tools_file(tmp_path):
    weights = {
        "t": torch.rand(70, 50).T,
        "flag": torch.tensor(True),
        "none": torch.empty(0),
        "x": torch.rand(3).double(),
    }
    torch.save({"nets": {"ema": weights | {"_extra_state": "text"}, "other": {}}}, tmp_path / "a.pt")
    arguments = ("export", tmp_path / "a.pt", tmp_path / "a.safetensors", "--memory-budget", "8KiB")
    assert "Name the weights with --entry" in refusal(*arguments)
    assert "nets.ema, nets.other" in refusal(*arguments, "--entry", "nets.typo")
    assert "leaves out _extra_state" in cli(*arguments, "--entry", "nets.ema").stderr
    assert_identical(load_file(tmp_path / "a.safetensors"), weights)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["a.txt"], "pass --format"),
        (["a.pt", "--dtype", "int8"], "--dtype takes one of"),
        (["a.pt", "--entry", "modle"], "Choose among: model, step"),
        (["a.safetensors", "--entry", "step"], "step is not a model's weights"),
        (["a.safetensors", "--entry", "step", "--entry", "model"], "Pass --entry once"),
        (["a.ckpt", "--entry", "step"], "needs the model's weights"),
        (["a.pt", "--rename", "layer"], "joined by '='"),
        (["a.pt", "--rename", "net.="], "no name starts with 'net.'"),
        (["a.pt", "--rename", "layer0=layer1"], "makes two names equal"),
        (["a.pt", "--memory-budget", "lots"], "takes a size"),
        (["source/sharded_ckpt.json/a.pt"], "is a file, and no folder"),
        (["source", "--format", "pt", "--force"], "is a folder"),
    ],
)
def test_a_mistake_gets_a_sentence(source, tmp_path, arguments, expected):
    assert expected in refusal("export", source, tmp_path / arguments[0], *arguments[1:])
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("command", ["inspect", "verify", "ls"])
def test_a_wrong_path_gets_a_sentence(tmp_path, command):
    assert "does not exist" in refusal(command, tmp_path / "typo")
    assert "does not exist" in as_json(command, tmp_path / "typo", status=2)["error"]
