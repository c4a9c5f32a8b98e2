"""The `hf` export of an adapter holds what PEFT itself would have saved."""

import json
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

import sharded_ckpt
from tests.cli.running import cli, refusal
from tests.support import ranks
from tests.support.compare import assert_identical


class Adapter(NamedTuple):
    config: str
    settings: dict
    in_place: bool = False
    name: str = "default"


LAYERS = {"target_modules": ["q_proj", "down_proj"]}
EXPORTED = {
    "lora": Adapter("LoraConfig", LAYERS | {"bias": "all", "modules_to_save": ["lm_head"]}, name="mine"),
    "dora": Adapter("LoraConfig", LAYERS | {"use_dora": True}),
    "embeddings": Adapter("LoraConfig", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tokens": Adapter("LoraConfig", LAYERS | {"trainable_token_indices": [1, 2]}),
    "in-place": Adapter("LoraConfig", LAYERS | {"modules_to_save": ["lm_head"]}, in_place=True),
    "ia3": Adapter("IA3Config", LAYERS | {"feedforward_modules": ["down_proj"]}),
    "loha": Adapter("LoHaConfig", LAYERS),
    "lokr": Adapter("LoKrConfig", LAYERS),
}
REFUSED = {
    "prompt": Adapter("PromptTuningConfig", {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}),
    "two": Adapter("LoraConfig", LAYERS),
}


def save_each_both_ways(root):
    import peft
    import transformers

    from accelerate_ckpt.peft_weights import left_out_of_a_save
    from sharded_ckpt.adapters.live_state import LiveState

    sizes = {"vocab_size": 7, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    for case, adapter in (EXPORTED | REFUSED).items():
        config = getattr(peft, adapter.config)(**adapter.settings)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2, mlp_bias=True))
        if adapter.in_place:
            model.add_adapter(config)
        else:
            model = peft.get_peft_model(model, config, adapter.name)
        if case == "two":
            model.add_adapter("other", config)
        for parameter in model.parameters():
            parameter.data.normal_()
        model.save_pretrained(root / case / "stock")
        # The weights that a Trainer's checkpoint has.
        weights = model.state_dict()
        for name in left_out_of_a_save(model, LiveState({"model": model}).models["model",], weights):
            del weights[name]
        sharded_ckpt.save(root / case / "ours", {"model": weights})
        config.save_pretrained(root / case / "ours")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    ranks.run(1, save_each_both_ways, root, env={"HF_HUB_OFFLINE": "1"})
    return root


@pytest.mark.parametrize("case", EXPORTED)
def test_the_names_and_values_are_pefts(saved, tmp_path, case):
    cli("export", saved / case / "ours", tmp_path, "--format", "hf")
    (stock,) = (saved / case / "stock").rglob("adapter_model.safetensors")
    assert_identical(load_file(tmp_path / stock.name), load_file(stock))
    assert {path.name for path in tmp_path.iterdir()} == {stock.name, "adapter_config.json"}


def test_a_stock_adapter_of_any_type_keeps_its_names(saved, tmp_path):
    cli("export", saved / "prompt/stock", tmp_path, "--format", "hf", "--dtype", "bf16")
    weights = load_file(tmp_path / "adapter_model.safetensors")
    assert {name: each.dtype for name, each in weights.items()} == {"prompt_embeddings": torch.bfloat16}
    assert json.loads((tmp_path / "adapter_config.json").read_text())["peft_type"] == "PROMPT_TUNING"


def test_what_takes_the_live_model_is_refused(saved, tmp_path):
    sharded_ckpt.save(tmp_path / "bare", sharded_ckpt.read(saved / "dora/ours"))
    for source, cause in (
        (saved / "prompt/ours", "of type PROMPT_TUNING"),
        (saved / "two/ours", "the adapters [default, other]"),
        (tmp_path / "bare", "no adapter_config.json"),
    ):
        message = refusal("export", source, tmp_path / "out", "--format", "hf")
        assert cause in message and "save_pretrained" in message
    assert [path.name for path in tmp_path.iterdir()] == ["bare"]
