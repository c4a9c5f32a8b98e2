"""Real runs are exported, and one process without the engine loads every export with its stock tool."""

import json
import os
import site
from types import SimpleNamespace

import pytest
import torch

import sharded_ckpt
from tests.cli.running import as_json, cli
from tests.support import ranks, training
from tests.support.compare import assert_identical

LAYOUTS = ("fsdp2", "fsdp1", "zero3")
WIDE = torch.arange(3500.0).view(50, 70)

ONE_FILE = "a torch.save file with a sharded-ckpt manifest"


def bare_loop(path):
    model = training.wrap(training.Net(), "fsdp2")
    optimizer = training.adamw(model.parameters())
    scheduler = training.schedule(optimizer)
    training.train(model, optimizer, scheduler, range(3))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 3}
    sharded_ckpt.save(path, state | {"wide": WIDE, "empty": torch.empty(0, 3)})


def lightning_run(path, layout):
    from lightning_ckpt import ShardedCheckpointIO
    from tests.support.lightning_runs import task_for, trainer_for

    trainer = trainer_for(layout, max_steps=3, plugins=[ShardedCheckpointIO()])
    trainer.fit(task_for(layout))
    trainer.save_checkpoint(path)


def trainer_run(folder, lora):
    import accelerate
    import tokenizers
    import transformers

    import accelerate_ckpt

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    config = transformers.GPT2Config(vocab_size=19, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(19, (16, 8))]
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True, modules_to_save=["ln_f"]))
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, use_cpu=True, max_steps=2, save_steps=2, report_to=[]),
        data_collator=transformers.default_data_collator,
        train_dataset=rows,
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words),
    )
    assert isinstance(trainer.accelerator, accelerate.Accelerator)
    accelerate_ckpt.enable(trainer.accelerator)
    trainer.train()
    return trainer.model.state_dict()


def runs(root):
    bare_loop(root / "bare")
    for layout in LAYOUTS:
        lightning_run(root / f"{layout}.ckpt", layout)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, out = tmp_path_factory.mktemp("runs"), tmp_path_factory.mktemp("exports")
    ranks.run(2, runs, root)
    alone = {"init": False, "env": dict.fromkeys(("WORLD_SIZE", "RANK", "LOCAL_RANK"))}
    gpt, lora = (ranks.run(1, trainer_run, root / name, name == "lora", **alone)[0] for name in ("trainer", "lora"))
    small = ("--memory-budget", "8KiB")  # cuts tensors into pieces
    exports = {
        "tree.pt": ("bare", *small),
        "model.pt": ("bare", "--entry", "model", "--dtype", "bf16", "--rename", "blocks.=layers."),
        "bare.safetensors": ("bare", *small),
        "lightning.safetensors": ("fsdp2.ckpt", "--rename", "net.=", "--dtype", "float16"),
        **{f"{layout}.ckpt": (f"{layout}.ckpt",) for layout in LAYOUTS},
        "bare.ckpt": ("bare", "--rename", "=net."),
        "bare.dcp": ("bare", "--format", "dcp", *small),
        "gpt.hf": ("trainer/checkpoint-2", "--format", "hf", "--max-shard-size", "2KB"),
        "half.hf": ("trainer/checkpoint-2", "--format", "hf", "--dtype", "bfloat16"),
        "lora.peft": ("lora/checkpoint-2", "--format", "hf"),
    }
    said = {name: cli("export", root / source, out / name, *rest).stderr for name, (source, *rest) in exports.items()}
    # Without `site`, not even our start-up hook is imported.
    path = os.pathsep.join([str(ranks.ROOT), *site.getsitepackages()])
    ranks.command(["python", "-S", "-m", "tests.cli.stock", out, root / "found"], root, PYTHONPATH=path)
    return SimpleNamespace(root=root, out=out, gpt=gpt, lora=lora, said=said, found=torch.load(root / "found"))


def cast(weights, dtype):
    return {name: each.to(dtype) for name, each in weights.items()}


def test_pt_is_the_tree_that_read_gives(made):
    tree = made.found["tree.pt"]
    assert_identical(tree, sharded_ckpt.read(made.root / "bare"))
    assert tree["model"]["head.weight"].data_ptr() == tree["model"]["embed.weight"].data_ptr()


def test_one_entry_is_written_bare_renamed_and_cast(made):
    weights = cast(sharded_ckpt.read(made.root / "bare")["model"], torch.bfloat16)
    expected = {name.replace("blocks.", "layers."): each for name, each in weights.items()}
    assert_identical(dict(made.found["model.pt"]), expected)


def test_safetensors_holds_the_weights_under_plain_names(made):
    assert_identical(made.found["bare.safetensors"], dict(sharded_ckpt.read(made.root / "bare")["model"]))
    stored = cast(sharded_ckpt.read(made.root / "fsdp2.ckpt")["state_dict"], torch.float16)
    assert_identical(made.found["lightning.safetensors"], {name[4:]: each for name, each in stored.items()})


@pytest.mark.parametrize("name", [f"{each}.ckpt" for each in (*LAYOUTS, "bare")])
def test_stock_lightning_resumes_the_run(made, name):
    losses, step = made.found[name]
    assert (losses, step) == (pytest.approx(training.uninterrupted_losses(6)[3:], rel=1e-4), 6)
    assert torch.load(made.out / name).keys().isdisjoint({"random", "shuffles", "validation_due"})
    assert "model's order" not in made.said[name]
    assert ("not saved by a Lightning Trainer" in made.said[name]) == (name == "bare.ckpt")


def test_stock_dcp_resumes_the_run(made):
    losses, step, wide = made.found["bare.dcp"]
    assert (losses, step) == (pytest.approx(training.uninterrupted_losses(6)[3:], rel=1e-4), 3)
    assert_identical(wide, WIDE)


@pytest.mark.parametrize(("name", "dtype"), [("gpt.hf", torch.float32), ("half.hf", torch.bfloat16)])
def test_from_pretrained_opens_a_trainers_checkpoint(made, name, dtype):
    found = made.found[name]
    assert_identical(dict(found["weights"]), cast(made.gpt, dtype))
    assert (found["tied"], found["problems"], found["tokens"]) == (True, [], [2, 1])
    file_of = json.loads((made.out / name / "model.safetensors.index.json").read_text())["weight_map"]
    assert "lm_head.weight" not in file_of and (len(set(file_of.values())) > 1) == (name == "gpt.hf")
    assert (made.out / name / "trainer_state.json").exists() == (name == "gpt.hf"), "a cast model is no run to resume"


def test_peft_opens_a_trainers_adapter(made):
    assert_identical(dict(made.found["lora.peft"]), dict(made.lora))
    assert all(each.any() for name, each in made.lora.items() if "lora_B" in name), "they start as zeros"


def test_diff_sees_through_formats_and_layouts(made):
    for export, *rest in (("tree.pt",), ("bare.dcp",), ("bare.safetensors", "--entry", "model")):
        assert as_json("diff", made.root / "bare", made.out / export, *rest)["identical"]
    report = as_json("diff", made.root / "fsdp2.ckpt", made.out / "fsdp2.ckpt", "--entry", "state_dict")
    assert report["identical"] and report["compared"] == len(training.Net().state_dict())
    arguments = ("diff", made.root / "fsdp2.ckpt", made.root / "bare", "--entry", "model", "--entry", "optimizer")
    report = as_json(*arguments, "--rename", "net.=")
    assert report["identical"] and report["compared"] > len(training.Net().state_dict())


def test_ls_finds_each_frameworks_step(made):
    rows = as_json("ls", made.root)["checkpoints"]
    assert [(row["name"], row["step"], row["producer"], row["format"]) for row in rows] == [
        ("bare", 3, "sharded-ckpt", "a sharded-ckpt folder"),
        *(
            (f"{layout}.ckpt", 3, "Lightning", ONE_FILE if layout == "fsdp1" else "a sharded-ckpt folder")
            for layout in LAYOUTS
        ),
        *((f"{run}/checkpoint-2", 2, "transformers.Trainer", "a sharded-ckpt folder") for run in ("trainer", "lora")),
    ]
