"""Folders with a file or subfolder for each object, as Accelerate and transformers.Trainer write them.

A Hugging Face model is such a folder with only weights, and DeepSpeed's own is one with only an engine.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from sharded_ckpt.formats.foreign import dcp, deepspeed, hugging_face, torch_file
from sharded_ckpt.formats.foreign.source import Embedded, ForeignSource, PerRank, or_broken, weights_source
from sharded_ckpt.formats.foreign.spans import Unusable, parsing
from sharded_ckpt.formats.foreign.survey import Survey
from sharded_ckpt.formats.manifest import RANDOM_STREAMS
from sharded_ckpt.notices import warn

Reader = Callable[[Survey, str], Any]

_RANDOM = re.compile(r"random_states_(\d{1,7})\.pkl|rng_state(?:_(\d{1,7}))?\.pth")
_DEEPSPEED_TAG = re.compile(r"pytorch_model(_\d+)?")


def _read_file(survey: Survey, name: str) -> Any:
    return survey.read(name, torch_file.parse)


def _read_dcp(key: str, survey: Survey, name: str) -> Any:
    with parsing(survey.where(name)):
        return dcp.read_tree(survey, name)[key]


def _refuse_local_shards(survey: Survey, name: str) -> Any:
    raise Unusable(
        f"{survey.where(name)} is one rank's local state, which does not say where its shards belong. Resume with "
        "Accelerate at the saved world size, and save with SHARDED_STATE_DICT or FULL_STATE_DICT."
    )


# A name, whose group is the object's number; the entry; and how to read it. The first match for an entry wins.
_PARTS: list[tuple[str, str, Reader]] = [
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


def describe(survey: Survey) -> ForeignSource | None:
    listing = survey.listing()
    present = [*listing.files, *(f"{name}/" for name in listing.folders)]
    parts: dict[str, tuple[Reader, str]] = {}
    for pattern, kind, read in _PARTS:
        for match in filter(None, map(re.compile(pattern).fullmatch, present)):
            parts.setdefault(_key(kind, int(match[1] or 0)), (read, match[0]))
    random = {int(match[1] or match[2] or 0): match[0] for match in filter(None, map(_RANDOM.fullmatch, present))}
    engines = _describe_engines(survey, has_weights="model" in parts)
    if not engines and not random and "model" not in parts:
        return None
    if not engines and not random and len(parts) == 1:
        read, name = parts["model"]
        return weights_source("a Hugging Face folder", read(survey, name))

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
            source.contents[key] = or_broken(read, survey, name)
    if random:
        source.contents |= _random_streams(survey, random)
    return source


def _key(kind: str, number: int) -> str:
    return f"{kind}_{number}" if number or kind == "custom" else kind


def _describe_engines(survey: Survey, *, has_weights: bool) -> dict[int, ForeignSource]:
    """Accelerate gives each engine a tag of its own, and `latest` names only the last."""
    tags = {
        int(match[1][1:] if match[1] else 0): f"{match[0]}/"
        for match in filter(None, map(_DEEPSPEED_TAG.fullmatch, survey.listing().folders))
        if deepspeed.holds_states(survey, f"{match[0]}/")
    }
    try:
        if not tags and (tag := deepspeed.find_tag(survey)) is not None:
            tags = {0: tag}
    except Unusable as error:
        if not has_weights:
            raise
        if survey.team.rank == 0:  # published models often keep `latest` without the folder that it names
            warn(f"Using the weights beside DeepSpeed's files, without its optimizer state: {error}")
    return {number: deepspeed.describe(survey, tag) for number, tag in tags.items()}


def _random_streams(survey: Survey, files: dict[int, str]) -> dict[str, Any]:
    """Each rank fetches only its own file."""
    survey.require(files.values())
    streams = {
        rank: Embedded.at(name, 0, survey.files[name].size or 0, functools.partial(_as_streams, rank))
        for rank, name in files.items()
    }
    first = or_broken(_read_file, survey, files[min(files)])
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
