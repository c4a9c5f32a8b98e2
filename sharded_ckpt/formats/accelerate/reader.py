"""Folders with a file or subfolder for each object, as Accelerate and transformers.Trainer write them.

A Hugging Face model is such a folder with only weights, and DeepSpeed's own is one with only an engine.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from sharded_ckpt.formats.dcp import reader as dcp
from sharded_ckpt.formats.deepspeed import reader as deepspeed
from sharded_ckpt.formats.foreign import torch_file
from sharded_ckpt.formats.foreign.finder import FileFinder
from sharded_ckpt.formats.foreign.source import Embedded, ForeignSource, or_unreadable, weights_source
from sharded_ckpt.formats.foreign.spans import UnreadableError, parsing
from sharded_ckpt.formats.hugging_face import reader as hugging_face
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.tree import RANDOM_STREAMS, PerRank

PartReader = Callable[[FileFinder, str], Any]

TRAINER_STATE = "trainer_state.json"
_RANDOM = re.compile(r"random_states_(\d{1,7})\.pkl|rng_state(?:_(\d{1,7}))?\.pth")
_DEEPSPEED_TAG = re.compile(r"pytorch_model(_\d+)?")


def _read_file(finder: FileFinder, name: str) -> Any:
    return finder.read(name, torch_file.parse)


def _read_dcp(key: str, finder: FileFinder, name: str) -> Any:
    with parsing(finder.where(name)):
        return dcp.read_tree(finder, name)[key]


def _refuse_local_shards(finder: FileFinder, name: str) -> Any:
    raise UnreadableError(
        f"{finder.where(name)} is one rank's local state, which does not say where its shards belong. Resume with "
        "Accelerate at the saved world size, and save with SHARDED_STATE_DICT or FULL_STATE_DICT."
    )


# A name, whose group is the object's number; the entry; and how to read it. The first match for an entry wins.
_PARTS: list[tuple[str, str, PartReader]] = [
    (r"pytorch_model_fsdp_(\d+)/", "model", functools.partial(_read_dcp, "model")),
    (r"pytorch_model_fsdp(?:_(\d+))?\.bin", "model", hugging_face.read_weights),
    *((f"{re.escape(name)}()", "model", hugging_face.read_weights) for name in hugging_face.WEIGHTS_FILES),
    (r"model_(\d+)\.safetensors", "model", hugging_face.read_weights),
    (r"pytorch_model_(\d+)\.bin", "model", hugging_face.read_weights),
    (r".*\.safetensors\.index\.json()", "model", hugging_face.read_weights),
    (r"pytorch_model_fsdp(?:_(\d+))?_rank0\.bin", "model", _refuse_local_shards),
    (r"optimizer_(\d+)/", "optimizer", functools.partial(_read_dcp, "optimizer")),
    (r"optimizer(?:_(\d+))?\.(?:bin|pt)", "optimizer", _read_file),
    (r"optimizer_(\d+)_rank0\.bin", "optimizer", _refuse_local_shards),
    (r"scheduler(?:_(\d+))?\.(?:bin|pt)", "scheduler", _read_file),
    (r"scaler\.pt()", "scaler", _read_file),
    (r"dl_state_dict(?:_(\d+))?\.bin", "dataloader", _read_file),
    (r"sampler(?:_(\d+))?\.bin", "sampler", _read_file),
    (r"custom_checkpoint_(\d+)\.pkl", "custom", _read_file),
]


MARKER = "|".join([_RANDOM.pattern, *(pattern for pattern, kind, _ in _PARTS if kind == "model")])


def describe(finder: FileFinder) -> ForeignSource | None:
    listing = finder.listing()
    present = [*listing.files, *(f"{name}/" for name in listing.folders)]
    parts: dict[str, tuple[PartReader, str]] = {}
    for pattern, kind, read in _PARTS:
        for match in filter(None, map(re.compile(pattern).fullmatch, present)):
            parts.setdefault(_key(kind, int(match[1] or 0)), (read, match[0]))
    random = {int(match[1] or match[2] or 0): match[0] for match in filter(None, map(_RANDOM.fullmatch, present))}
    engines = _describe_engines(finder, has_weights="model" in parts)
    if not engines and not random and "model" not in parts:
        return None
    if not engines and not random and len(parts) == 1 and TRAINER_STATE not in present:
        read, name = parts["model"]
        return weights_source("a Hugging Face folder", read(finder, name))

    source = ForeignSource("an Accelerate folder", {}, world_size=max(random) + 1 if len(random) > 1 else None)
    for number, engine in sorted(engines.items(), reverse=True):
        source.world_size, source.offered = engine.world_size, engine.offered
        for key, value in engine.contents.items():
            source.contents[_key(key, number) if key in ("model", "optimizer", "scheduler") else key] = value
    if engines and not random and not parts:
        source.kind = engines[min(engines)].kind
    for key, (read, name) in parts.items():
        # Beside DeepSpeed's masters, Trainer saves rounded weights. A scheduler in a file is the one that it steps.
        if key not in source.contents or key.startswith("scheduler"):
            source.contents[key] = or_unreadable(read, finder, name)
    if random:
        source.contents |= _random_streams(finder, random)
    if TRAINER_STATE in present:
        text = or_unreadable(finder.read, TRAINER_STATE, lambda file: file.whole().decode())
        source.offered = source.offered | {"trainer_state": text}
    return source


def _key(kind: str, number: int) -> str:
    return f"{kind}_{number}" if number or kind == "custom" else kind


def _describe_engines(finder: FileFinder, *, has_weights: bool) -> dict[int, ForeignSource]:
    """Accelerate gives each engine a tag of its own, and `latest` names only the last."""
    tags = {
        int(match[1][1:] if match[1] else 0): f"{match[0]}/"
        for match in filter(None, map(_DEEPSPEED_TAG.fullmatch, finder.listing().folders))
        if deepspeed.holds_states(finder, f"{match[0]}/")
    }
    try:
        if not tags and (tag := deepspeed.find_tag(finder)) is not None:
            tags = {0: tag}
    except UnreadableError as error:
        if not has_weights:
            raise
        if finder.team.rank == 0:  # published models often keep `latest` without the folder that it names
            warn(f"Using the weights beside DeepSpeed's files, without its optimizer state: {error}")
    return {number: deepspeed.describe(finder, tag) for number, tag in tags.items()}


def _random_streams(finder: FileFinder, files: dict[int, str]) -> dict[str, Any]:
    """Each rank fetches only its own file."""
    finder.require(files.values())
    streams = {
        rank: Embedded.at(name, 0, finder.files[name].size or 0, functools.partial(_as_streams, rank))
        for rank, name in files.items()
    }
    first = or_unreadable(_read_file, finder, files[min(files)])
    step = {"step": first["step"]} if isinstance(first, dict) and "step" in first else {}
    return {"random": PerRank(streams, streams=True), **step}


def _as_streams(rank: int, saved: dict[str, Any]) -> dict[str, Any]:
    """Accelerate's or Trainer's random states, in the form that our global streams take."""
    if "random_state" in saved:
        plain = {"python": saved["random_state"], "numpy": saved["numpy_random_seed"]}
        states = {"torch": saved["torch_manual_seed"]}
        states |= {match[1]: saved[key] for key in saved if (match := re.fullmatch(r"torch_(\w+)_manual_seed", key))}
    else:
        plain = {"python": saved["python"], "numpy": saved["numpy"]}
        states = {"torch" if key == "cpu" else key: saved[key] for key in saved if key not in (*plain, "xla")}
    packed = {kind: _of_this_device(state, rank).numpy().tobytes() for kind, state in states.items() if len(state)}
    return {RANDOM_STREAMS: {"rank": rank, **plain, **packed}}


def _of_this_device(states: Any, rank: int) -> Any:
    """Each rank saved a state for every device of its node."""
    if isinstance(states, torch.Tensor):
        return states
    return states[
        (torch.accelerator.current_device_index() if torch.accelerator.is_available() else rank) % len(states)
    ]
