"""The versions of each host that we attach to. `make test-compat` tests both ends of these ranges."""

import re

from sharded_ckpt.errors import CheckpointError

# The oldest that works, and the first that is refused.
SUPPORTED = {"lightning": ("2.5.5", "3"), "accelerate": ("1.10", "2"), "transformers": ("4.57.1", "6")}


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def require_version(host: str, version: str) -> None:
    """We rely on a host's private parts, so another version is refused at set-up and not at the first save."""
    oldest, refused = SUPPORTED[host]
    if not release(oldest) <= release(version) < release(refused):
        raise CheckpointError(
            f"sharded-ckpt is switched on, but does not support {host} {version}. "
            f"Install a version that is >={oldest},<{refused}, or switch it off."
        )
