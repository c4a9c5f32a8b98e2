"""Loaders' positions, schedules' lengths and the global batch, for an integration whose host owns the loop."""

from sharded_ckpt.adapters.loaders.batch_size import (
    accumulation_for,
    cannot_keep,
    describe_change,
    set_deepspeed_accumulation,
)
from sharded_ckpt.adapters.loaders.format_1 import resume_format_1
from sharded_ckpt.adapters.loaders.kinds import is_loader, is_torchdatas, keeps_its_own_place, require_elastic
from sharded_ckpt.adapters.loaders.position import Position, cannot_resume
from sharded_ckpt.adapters.loaders.sampler_state import Generators, global_states, global_streams_kept
from sharded_ckpt.adapters.loaders.samplers import has_own_state, length_of
from sharded_ckpt.adapters.loaders.tracker import LoaderTracker, Mark
from sharded_ckpt.adapters.loaders.tracking import track
from sharded_ckpt.adapters.loaders.training_pass import Visit, in_training, worth_keeping
from sharded_ckpt.adapters.schedule_length import as_built, rescaled, shape_of
from sharded_ckpt.state.tree import DATA_POSITION

__all__ = [
    "DATA_POSITION",
    "Generators",
    "LoaderTracker",
    "Mark",
    "Position",
    "Visit",
    "accumulation_for",
    "as_built",
    "cannot_keep",
    "cannot_resume",
    "describe_change",
    "global_states",
    "global_streams_kept",
    "has_own_state",
    "in_training",
    "is_loader",
    "is_torchdatas",
    "keeps_its_own_place",
    "length_of",
    "require_elastic",
    "rescaled",
    "resume_format_1",
    "set_deepspeed_accumulation",
    "shape_of",
    "track",
    "worth_keeping",
]
