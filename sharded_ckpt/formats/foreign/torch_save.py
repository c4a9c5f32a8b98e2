"""Checkpoints made of torch.save files: a dict, bare weights, Lightning's .ckpt, Composer's file and OLMo's folder."""

from typing import Any

from sharded_ckpt.formats.foreign import torch_file
from sharded_ckpt.formats.foreign.pickles import Call
from sharded_ckpt.formats.foreign.source import ForeignSource, keyed_source, or_broken
from sharded_ckpt.formats.foreign.spans import Span, Unusable
from sharded_ckpt.formats.foreign.survey import Survey

_OLMO_FILES = {"model.pt": "model", "optim.pt": "optimizer", "other.pt": "train", "train.pt": "train"}


def parse_dict(file: Span) -> dict[Any, Any]:
    tree = torch_file.parse(file)
    if not isinstance(tree, dict):
        what = f"pickled {tree.name}" if type(tree) is Call else type(tree).__name__.removeprefix("Stored")
        raise Unusable(
            f"{file.where} holds a {what} and not a dict, so it has no entries. Load it with torch.load, which needs "
            "weights_only=False for a pickled class, and save a dict such as its state_dict."
        )
    return tree


def describe_file(file: Span) -> ForeignSource:
    tree = parse_dict(file)
    state = tree.get("state")
    if not isinstance(state, dict) or "model" not in state or not tree.keys() <= {"state", "rng"}:
        return keyed_source("a Lightning file" if "pytorch-lightning_version" in tree else "a torch.save file", tree)
    # Composer keys its optimizer and schedulers by class name.
    offered = {"model": state["model"]}
    for key in ("optimizer", "scheduler"):
        if isinstance(by_class := state.get(f"{key}s"), dict) and len(by_class) == 1:
            (offered[key],) = by_class.values()
    return ForeignSource("a Composer file", tree, offered)


def describe_olmo(survey: Survey) -> ForeignSource | None:
    present = survey.listing().files
    if "model.pt" not in present:
        return None
    contents = {key: or_broken(survey.read, name, parse_dict) for name, key in _OLMO_FILES.items() if name in present}
    train = contents.get("train")
    return ForeignSource("an OLMo folder", contents, offered=train if isinstance(train, dict) else {})
