"""The options that every entry point shares, checked in one place. Imports no torch: launchers use it."""

import difflib
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sharded_ckpt.errors import CheckpointError

_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


# As the `process_group`, this makes an operation involve no other rank.
THIS_RANK_ONLY = "this rank only"
Given = Mapping[str, Any]  # options as the user spelt them, not yet checked


class Interval(NamedTuple):
    """One of the two is 0."""

    steps: int
    seconds: float


@dataclass(frozen=True)
class Options:
    async_save: bool = False
    overlap: bool = False
    portable: bool | None = None  # None: whatever the host would write
    read_from: str = "auto"
    replicas: int = 1
    hard_links: bool = False
    memory_budget: int = 256 * 2**20
    timeout: float = 600.0
    strict: bool = True
    rename: Mapping[str, str] = field(default_factory=dict)
    weights_only: bool = True
    resume_data: bool = True
    keep_batch_size: bool = False
    auto_resume: bool = False
    save_on_signal: bool = False
    local_dir: str | None = None
    local_every: Interval | None = None
    process_group: Any = None
    storage_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def chunk_bytes(self) -> int:
        """The size of one buffer in flight. Small enough to stay in cache, and for several to fit the budget."""
        return max(4096, min(4 * 2**20, self.memory_budget // 16))

    @property
    def durable_replicas(self) -> int:
        """With a local tier, `replicas` is for that."""
        return 1 if self.local_dir else self.replicas

    @property
    def saves_by_itself(self) -> bool:
        return self.save_on_signal or self.local_dir is not None

    def is_portable(self, as_stock: bool) -> bool:
        """Whether to write stock files. Asking for something that only the sharded folder has chooses that."""
        if self.portable is None:
            return as_stock and self.durable_replicas == 1 and not self.hard_links
        return self.portable


def parse_options(given: Given) -> Options:
    """Check options as code, a config file or the environment spells them."""
    parsed = {}
    for name, value in given.items():
        if name not in _PARSERS:
            nearest = difflib.get_close_matches(str(name), _PARSERS, n=1, cutoff=0.5)
            hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
            raise CheckpointError(f"Unknown option {name!r}. {hint}The options are {', '.join(_PARSERS)}.")
        parse, expected = _PARSERS[name]
        try:
            parsed[name] = parse(value)
        except (TypeError, ValueError, KeyError, OverflowError):
            raise CheckpointError(f"Option {name} must be {expected}, not {value!r}.") from None
    options = Options(**{"async_save": bool(parsed.get("overlap") or parsed.get("local_dir")), **parsed})
    if options.local_every and not options.local_dir:
        raise CheckpointError("local_every needs local_dir, a folder on each node's own disk or RAM disk.")
    if options.portable and (options.hard_links or (options.replicas > 1 and not options.local_dir)):
        raise CheckpointError("hard_links and replicas need the sharded folder. Leave them out, or portable=True.")
    return options


def alone(given: Given) -> Given:
    return {**given, "process_group": THIS_RANK_ONLY}


def as_switch(value: object) -> bool | None:
    """Read a boolean as people write it; None if it is not one."""
    return _WORDS.get(str(value).strip().lower()) if isinstance(value, str | int) else None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _boolean(value: Any) -> bool:
    return _WORDS[str(value).strip().lower()]


def _read_from(value: Any) -> str:
    _require(value in ("auto", "rank0", "once"))
    return str(value)


def _count(value: Any) -> int:
    count = int(str(value))
    _require(count >= 1)
    return count


def _seconds(value: Any) -> float:
    seconds = value.total_seconds() if hasattr(value, "total_seconds") else _amount(value, "parse_timespan")
    _require(0 < seconds < math.inf)
    return float(seconds)


def parse_interval(value: Any) -> Interval | None:
    """A number counts steps, and a time has a unit."""
    if value is None or isinstance(value, Interval):
        return value
    with suppress(ValueError):
        float(str(value))
        return Interval(_count(value), 0)
    _require(not str(value).strip().lstrip("+-").replace(".", "").isdigit())
    return Interval(0, _seconds(value))


def _local_folder(value: Any) -> str | None:
    _require(value is None or (bool(os.fspath(value)) and "://" not in os.fspath(value)))
    return None if value is None else os.path.expandvars(os.fspath(value))


def _size(value: Any) -> int:
    return _count(int(_amount(value, "parse_size")))


def _amount(value: Any, parser: str) -> float:
    """A number, or text with a unit for this function of humanfriendly's."""
    with suppress(ValueError):
        return float(str(value))
    import humanfriendly  # not at the start of every process that is switched on

    with suppress(humanfriendly.InvalidSize, humanfriendly.InvalidTimespan):
        return float(getattr(humanfriendly, parser)(value))
    raise ValueError


def _mapping(value: Any) -> dict[str, Any]:
    _require(value is None or (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)))
    return dict(value or {})


def _prefixes(value: Any) -> dict[str, str]:
    prefixes = _mapping(value)
    _require(all(isinstance(prefix, str) for prefix in prefixes.values()))
    return prefixes


def _process_group(value: Any) -> Any:
    _require(value in (None, THIS_RANK_ONLY) or hasattr(value, "allreduce"))
    return value


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "async_save": (_boolean, "true or false"),
    "overlap": (_boolean, "true or false"),
    "portable": (lambda value: None if value is None else _boolean(value), "true or false"),
    "read_from": (_read_from, "'auto', 'rank0' or 'once'"),
    "replicas": (_count, "a whole number, 1 or more"),
    "hard_links": (_boolean, "true or false"),
    "memory_budget": (_size, "a number of bytes or a size such as '256MiB'"),
    "timeout": (_seconds, "a positive number of seconds or a time such as '30m'"),
    "strict": (_boolean, "true or false"),
    "rename": (_prefixes, "a mapping of stored prefix to live prefix, such as {'net.': ''}"),
    "weights_only": (_boolean, "true or false"),
    "resume_data": (_boolean, "true or false"),
    "keep_batch_size": (_boolean, "true or false"),
    "auto_resume": (_boolean, "true or false"),
    "save_on_signal": (_boolean, "true or false"),
    "local_dir": (_local_folder, "a folder on each node's own disk or RAM disk"),
    "local_every": (parse_interval, "a number of steps or a time such as '2m'"),
    "process_group": (_process_group, "a torch.distributed process group that this rank belongs to"),
    "storage_options": (_mapping, "a mapping of fsspec arguments"),
}
