"""The names of our files. Each starts with its save's ID, which is how we tell it from a file of the user's."""

import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from sharded_ckpt.storage.base import Folder

PREFIX = "sharded-"
EXTRAS = "sharded_ckpt.bin"  # in a portable folder, the data that the stock files lack
_SAVE_FILE = re.compile(r"([0-9a-f]{16})-(?:claim-([0-9]+)|part-[0-9]+|rank-[0-9]+(?:-kept)?\.safetensors)")
_SUPPLEMENT = re.compile(r"sharded-([0-9a-f]{16})-rank-([0-9]+)")


class SaveFile(NamedTuple):
    name: str
    save_id: str
    claimant: int | None  # the rank, if this is a claim


class Supplement(NamedTuple):
    name: str
    stamp: str
    rank: int


def new_save_id() -> str:
    return secrets.token_hex(8)  # not from `random`: a save must not draw from the user's streams


def data_file_name(save_id: str, rank: int, kept: bool = False) -> str:
    return f"{PREFIX}{save_id}-rank-{rank:05d}{'-kept' if kept else ''}.safetensors"


def claim_name(save_id: str, rank: int, prefix: str = PREFIX) -> str:
    return f"{prefix}{save_id}-claim-{rank}"


def part_name(save_id: str, number: int, prefix: str = PREFIX) -> str:
    """Where a file waits until it can take the name that its format prescribes."""
    return f"{prefix}{save_id}-part-{number}"


def supplement_name(stamp: str, rank: int) -> str:
    return f"{PREFIX}{stamp}-rank-{rank}"


def save_files(names: Iterable[str], prefix: str = PREFIX) -> list[SaveFile]:
    """Those of these files that some save wrote."""
    matches = (_SAVE_FILE.fullmatch(name, len(prefix)) for name in names if name.startswith(prefix))
    return [SaveFile(each.string, each[1], each[2] and int(each[2])) for each in matches if each]  # type: ignore[arg-type]


def supplements_in(folder: Folder) -> list[Supplement]:
    return [Supplement(each[0], each[1], int(each[2])) for each in map(_SUPPLEMENT.fullmatch, folder.folders()) if each]
