"""The versions of each host that we attach to. `make test-compat` tests both ends of these ranges."""

import re

from sharded_ckpt.errors import CheckpointError

# The oldest that works, and the first that is refused.
SUPPORTED = {"lightning": ("2.5.5", "3"), "accelerate": ("1.10", "2"), "transformers": ("4.57.1", "6")}


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def is_supported(host: str, version: str) -> bool:
    oldest, refused = SUPPORTED[host]
    return release(oldest) <= release(version) < release(refused)


def require_version(host: str, version: str) -> None:
    """We rely on a host's private parts, so another version is refused at set-up and not at the first save."""
    oldest, refused = SUPPORTED[host]
    if not is_supported(host, version):
        raise CheckpointError(
            f"sharded-ckpt is switched on, but does not support {host} {version}. "
            f"Install a version that is >={oldest},<{refused}, or switch it off."
        )


def attachment_error(host: str, version: str, fault: str) -> CheckpointError:
    oldest, refused = SUPPORTED[host]
    return CheckpointError(
        f"sharded-ckpt cannot attach to {host} {version}: {fault}. It supports the versions >={oldest},<{refused} that "
        f"leave this function unchanged. Install an older {host} or a newer sharded-ckpt, or switch it off."
    )
