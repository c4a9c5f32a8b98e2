"""The folders that DeepSpeed's `save_checkpoint` writes, and Lightning's wrapping of them."""

import copy
import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sharded_ckpt.errors import some
from sharded_ckpt.formats.deepspeed.partitions import Cutter, Placement, each_divided, end_to_end
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.foreign.addresses import Raw
from sharded_ckpt.formats.foreign.finder import FileFinder
from sharded_ckpt.formats.foreign.pickles import Call
from sharded_ckpt.formats.foreign.source import ForeignSource, UnreadableEntry, or_unreadable
from sharded_ckpt.formats.foreign.spans import (
    DamagedFileError,
    Span,
    UnreadableError,
    count,
    counts,
    damaged,
    inside,
    parsing,
)
from sharded_ckpt.formats.foreign.torch_file import parse_dict
from sharded_ckpt.state.stored import StoredTensor, is_tensor
from sharded_ckpt.state.tree import is_optimizer, parameter_keys

_LATEST = "latest"
_USUAL_TAG = re.compile(r"global_step\d+|checkpoint")
_STATES = re.compile(r".*mp_rank_(\d+)_(model|optim)_states\.pt")
MARKER = _STATES.pattern
_MODEL_STATES = "mp_rank_00_model_states.pt"
_MAX_WORLD_SIZE = 2**17

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# The client's state is mixed in with these.
_OWN_KEYS = frozenset(
    {
        *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler"),
        *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names", "csr_tensor_module_names"),
        *("dp_world_size", "mp_world_size", "ds_config", "ds_version", "data_sampler", "random_ltd"),
        *("checkpoint_parallel_dimensions", "universal_checkpoint_info", *_COUNTERS),
    }
)


class _Partition(NamedTuple):
    """What we need of one rank's optimizer file."""

    stage: int
    world_sizes: set[int]
    masters: list[StoredTensor]  # one for each flat buffer
    optimizer: Any
    paddings: list[list[int]] | None
    loss_scale: dict[str, Any] | None


def find_tag(finder: FileFinder) -> str | None:
    """The prefix of the save's files: the folder itself, or the one that `latest` names."""
    listing = finder.listing()
    if any(map(_STATES.fullmatch, listing.files)):
        return ""
    if _LATEST in listing.files:
        (tag,) = finder.read_all([_LATEST], _parse_latest, shards=True)
        if not holds_states(finder, f"{tag}/"):
            raise DamagedFileError(
                f"{finder.where(_LATEST)} names {tag}, but no rank can see DeepSpeed's files in a folder of that name. "
                "Bring back the disk that has them, or pass the folder of another save."
            )
        return f"{tag}/"
    tags = list(filter(_USUAL_TAG.fullmatch, listing.folders))
    if not tags or not holds_states(finder, f"{tags[0]}/"):
        return None
    if len(tags) > 1:
        raise DamagedFileError(
            f"no rank can see {finder.where(_LATEST)}, which says which of {some(tags)} to load. "
            "Bring back the disk that has it, or pass one of those folders."
        )
    return f"{tags[0]}/"


def holds_states(finder: FileFinder, prefix: str) -> bool:
    return any(map(_STATES.fullmatch, finder.listing(prefix).files))


def describe(finder: FileFinder, prefix: str) -> ForeignSource:
    with parsing(finder.where(prefix)):
        save = _TagFolder(finder, prefix)
        model, optimizer = save.model_and_optimizer()
    state = save.state
    contents = {key: value for key, value in state.items() if key not in _OWN_KEYS}
    offered = {key: state[key] for key in (*_COUNTERS, "data_sampler", "random_ltd") if state.get(key) is not None}
    scheduler = {} if state.get("lr_scheduler") is None else {"scheduler": state["lr_scheduler"]}
    if "pytorch-lightning_version" in contents:
        contents |= {"state_dict": model} | ({} if optimizer is None else {"optimizer_states": [optimizer]})
        offered |= scheduler
    else:
        contents = scheduler | contents | {"model": model} | ({} if optimizer is None else {"optimizer": optimizer})
    return ForeignSource("a DeepSpeed folder", contents, offered, save.world_size)


class _TagFolder:
    def __init__(self, finder: FileFinder, prefix: str) -> None:
        self._finder, self._prefix = finder, prefix
        self._where = finder.where(prefix)
        self._present = finder.listing(prefix).files
        self._cutter = Cutter()
        parallel = any(int(match[1]) for match in map(_STATES.fullmatch, self._present) if match)
        if parallel or any(name.startswith(("layer_", "expp_rank_")) for name in self._present):
            raise self._unsupported("tensor, pipeline or expert parallelism")
        if "offloaded_tensors" in finder.listing(prefix).folders:
            raise self._unsupported("NVMe offload")
        self._stage_3 = any(name.endswith(f"_{_MODEL_STATES}") for name in self._present)
        self.state = finder.read(self._model_file(0), parse_dict)
        self.world_size = count(self.state["dp_world_size"])
        if not 0 < self.world_size <= _MAX_WORLD_SIZE:
            raise ValueError("its world size is out of range")

    def model_and_optimizer(self) -> tuple[Any, Any]:
        if self.state.get("param_shapes") is None:
            return self._weights({}), self._unpartitioned_optimizer()
        bf16 = "bf16_" if any(name.startswith("bf16_zero_pp_rank_") for name in self._present) else ""
        files = [f"{self._prefix}{bf16}zero_pp_rank_{n}_mp_rank_00_optim_states.pt" for n in range(self.world_size)]
        if not self._stage_3 and not any(name.endswith("_optim_states.pt") for name in self._present):
            # They are often deleted to save space. The module's own weights are whole without them.
            return self._weights({}), UnreadableEntry(str(self._finder.lacking(files)), is_damage=True)
        partitions = self._finder.read_all(files, _parse_partition, shards=True)
        self._require_one_save(files, partitions)
        masters: dict[str, StoredTensor] = {}
        for number in range(len(self.state["param_shapes"])):
            masters |= self._cut(number, [each.masters[number] for each in partitions], partitions[0])
        return self._weights(masters), or_unreadable(self._optimizer, partitions)

    def _model_file(self, rank: int) -> str:
        return self._prefix + (f"zero_pp_rank_{rank}_" if self._stage_3 else "") + _MODEL_STATES

    def _unsupported(self, feature: str) -> UnreadableError:
        return UnreadableError(
            f"{self._where} was saved with {feature}, whose layout we cannot read. Resume it with DeepSpeed, or "
            "convert its weights with DeepSpeed's own scripts."
        )

    def _require_one_save(self, files: Sequence[str], partitions: Sequence[_Partition]) -> None:
        for name, partition in zip(files, partitions, strict=True):
            if partition.world_sizes != {self.world_size}:
                cause = f"it was not cut for {self.world_size} ranks, as the model's file was"
            elif len(partition.masters) != len(self.state["param_shapes"]) or (partition.stage == 3) != self._stage_3:
                cause = "its flat buffers are not those of the model's file"
            elif _steps_of(partition.optimizer) != _steps_of(partitions[0].optimizer):
                cause = "its step count is not rank 0's"
            else:
                continue
            raise damaged(self._finder.where(name), f"{cause}, so the files are from different saves")

    def _cut(self, number: int, flat: list[StoredTensor], first: _Partition) -> dict[str, StoredTensor]:
        listed = self.state["param_shapes"][number]
        shapes = [counts(shape) for shape in listed.values()]
        placements: list[Placement]
        if self._stage_3:
            placements = each_divided(shapes, self.world_size)
        else:
            paddings = list(map(count, first.paddings[number])) if first.paddings else [0] * len(shapes)
            placements = end_to_end(shapes, paddings, flat[0].shape[0])
        return dict(zip(listed, self._cutter.cut(placements, flat, stage=first.stage), strict=True))

    def _weights(self, masters: dict[str, StoredTensor]) -> OrderedDict[str, Any]:
        """The module's state_dict, with the masters in place of its rounded or absent weights."""
        module, shared = self.state["module"], self.state.get("shared_params") or {}
        exact = masters | self._frozen()
        # Only rank 0 lists ties, but below stage 3 they also show as one tensor under two names.
        tied = {id(module[name]): master for name, master in masters.items() if name in module and not self._stage_3}
        buffers = set(self.state.get("buffer_names") or ())
        weights = OrderedDict(module)
        vars(weights).update(getattr(module, "__dict__", {}))
        for name, value in module.items():
            found = (
                exact.get(name) or tied.get(id(value)) or (exact.get(shared.get(name, "")) if self._stage_3 else None)
            )
            if found is not None:
                weights[name] = found
            elif self._stage_3 and name not in buffers and is_tensor(value) and value.shape == (0,):
                del weights[name]  # a placeholder for a parameter that was not saved
        return weights

    def _frozen(self) -> dict[str, StoredTensor]:
        shapes = self.state.get("frozen_param_shapes")
        if not self._stage_3 or not shapes:
            return {}
        files = [self._model_file(rank) for rank in range(self.world_size)]
        fragments = self._finder.read_all(files, _parse_fragments, shards=True)
        frozen = {}
        for name, shape in shapes.items():
            placements = each_divided([counts(shape)], self.world_size)
            (frozen[name],) = self._cutter.cut(placements, [each[name] for each in fragments], stage=3)
        return frozen

    def _optimizer(self, partitions: list[_Partition]) -> dict[str, Any]:
        first = partitions[0]
        if not is_optimizer(first.optimizer):
            raise self._unsupported("elastic_checkpoint")
        if len(parameter_keys(first.optimizer)) != len(first.masters):
            raise damaged(self._where, "its optimizer's groups do not list its flat buffers")
        state: dict[str, dict[Any, Any]] = {}
        groups, numbers = [], iter(range(len(first.masters)))
        for group in first.optimizer["param_groups"]:
            if group.get("use_muon"):
                raise self._unsupported("DeepSpeed's Muon")
            members: list[str] = []
            for key, number in zip(group["params"], numbers, strict=False):
                members += self.state["param_shapes"][number]
                for field, shares in self._buffer_state(partitions, key, number, group).items():
                    for name, share in shares.items():
                        state.setdefault(name, {})[field] = share
            groups.append({key: value for key, value in group.items() if key != "param_names"} | {"params": members})
        return {"state": state, "param_groups": groups, "deepspeed": self._engine_state(first.loss_scale)}

    def _buffer_state(
        self, partitions: list[_Partition], key: int, number: int, group: dict[str, Any]
    ) -> dict[Any, dict[str, Any]]:
        """One flat buffer's optimizer state, by field and then by parameter."""
        fields = dict(names.state_at(partitions[0].optimizer, key))
        if fields and "step" in group:  # older fused kernels count for the whole group
            fields.setdefault("step", group["step"])
        shares: dict[Any, dict[str, Any]] = {}
        for field, value in fields.items():
            if isinstance(value, StoredTensor) and value.shape and field != "step":
                flat = [names.state_at(each.optimizer, key)[field] for each in partitions]
                if len(value.shape) > 1 or value.shape < partitions[0].masters[number].shape:
                    raise self._unsupported(f"an optimizer whose {field!r} is factored or quantised")
                shares[field] = self._cut(number, flat, partitions[0])
            else:
                # Each parameter gets its own counter, and not one that is tied to the others'.
                shares[field] = {name: copy.copy(value) for name in self.state["param_shapes"][number]}
        return shares

    def _unpartitioned_optimizer(self) -> Any:
        optimizer: Any = self.state.get("optimizer")
        if is_optimizer(optimizer):
            return {**optimizer, "deepspeed": self._engine_state(None)}
        return optimizer and UnreadableEntry(str(self._unsupported("16-bit weights and no ZeRO stage")))

    def _engine_state(self, loss_scale: dict[str, Any] | None) -> dict[str, Any]:
        """As our own checkpoints keep it. DeepSpeed does not record its scheduler's class."""
        own = {name: count(self.state[name]) for name in _COUNTERS if name in self.state}
        scheduler = self.state.get("lr_scheduler")
        return (
            own
            | ({"loss_scale": loss_scale} if loss_scale else {})
            | ({"lr_scheduler": {"class": None, "state": scheduler}} if scheduler else {})
        )


def _parse_latest(file: Span) -> str:
    return inside(file.read(0, min(file.size, 4096)).decode().strip(), file.where)


def _parse_fragments(file: Span) -> Any:
    return parse_dict(file)["frozen_param_fragments"]


def _parse_partition(file: Span) -> _Partition:
    saved = parse_dict(file)["optimizer_state_dict"]
    if saved.get("ds_zero_partition_groups"):
        raise UnreadableError(
            f"{file.where} was saved with expert parallelism, which we cannot read. Resume with DeepSpeed."
        )
    sizes, scaler = saved["partition_count"], saved.get("loss_scaler")
    dynamic = type(scaler) is Call and saved.get("dynamic_loss_scale")
    stage_3 = "fp32_flat_groups" in saved
    return _Partition(
        3 if stage_3 else 2,
        set(map(count, sizes if isinstance(sizes, list) else [sizes])),
        saved["fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"],
        saved["optimizer_state_dict" if stage_3 else "base_optimizer_state"],
        saved.get("param_alignment_paddings"),
        _loss_scale_of(scaler) if dynamic else None,
    )


def _loss_scale_of(scaler: Call) -> dict[str, Any] | None:
    """DeepSpeed's class is never built. Its fields are read from the inert node."""
    fields = {name: value for name in _LOSS_SCALE if type(value := scaler.state.get(name)) in (int, float)}
    return fields if "cur_iter" in fields else None


def _steps_of(optimizer: Any) -> list[Any]:
    """A step counter that is a tensor is still in its file, but its checksum stands for it."""
    if not is_optimizer(optimizer):
        return []
    steps = [names.state_at(optimizer, key).get("step") for key in parameter_keys(optimizer)]
    addresses = [step.address(0) if isinstance(step, StoredTensor) else step for step in steps]
    return [each.record and each.record.crc if isinstance(each, Raw) else each for each in addresses]
