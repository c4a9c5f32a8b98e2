"""Checkpoints made of torch.save files: a dict, bare weights, Lightning's .ckpt, Composer's file and OLMo's folder."""

from sharded_ckpt.formats.foreign.finder import FileFinder
from sharded_ckpt.formats.foreign.source import ForeignSource, keyed_source, or_unreadable
from sharded_ckpt.formats.foreign.spans import Span
from sharded_ckpt.formats.foreign.torch_file import is_torch_file, parse_dict

_OLMO_FILES = {"model.pt": "model", "optim.pt": "optimizer", "other.pt": "train", "train.pt": "train"}


def describe_file(file: Span) -> ForeignSource | None:
    if not is_torch_file(file):
        return None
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


def describe_olmo(finder: FileFinder) -> ForeignSource | None:
    present = finder.listing().files
    if "model.pt" not in present:
        return None
    contents = {
        key: or_unreadable(finder.read, name, parse_dict) for name, key in _OLMO_FILES.items() if name in present
    }
    train = contents.get("train")
    return ForeignSource("an OLMo folder", contents, offered=train if isinstance(train, dict) else {})
