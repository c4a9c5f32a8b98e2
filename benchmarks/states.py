"""The tensors that the engine is timed on."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

Shapes = dict[str, tuple[int, ...]]
CASES = ("large", "many")
RANKS = 2


def gpt2_shapes(smoke: bool) -> list[tuple[int, ...]]:
    width, words, layers = (8, 101, 1) if smoke else (768, 50257, 12)
    block = [(width,)] * 6 + [(width, 3 * width), (3 * width,), (width, width)]
    block += [(width, 4 * width), (4 * width,), (4 * width, width)]
    return [(words, width), (1024, width), (width,), (width,), *block * layers]


def shapes_of(case: str, smoke: bool) -> Shapes:
    if case == "many":
        return {f"weight_{n}": (64, 32) for n in range(12 if smoke else 9216)}
    kinds = ("weight", "exp_avg", "exp_avg_sq")
    return {f"{kind}_{n}": shape for kind in kinds for n, shape in enumerate(gpt2_shapes(smoke))}


def whole_tensors(shapes: Shapes) -> Iterator[tuple[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    return ((name, torch.rand(shape, generator=generator)) for name, shape in shapes.items())


def digest(tensors: Iterable[torch.Tensor]) -> bytes:
    hashed = xxhash.xxh3_64()
    for each in tensors:
        hashed.update(each.detach().contiguous().reshape(-1).numpy())
    return hashed.digest()


class State:
    """DTensors split along `dim`, or replicated. At version n, every element's bits are those of version 0, plus n."""

    def __init__(self, shapes: Shapes, dim: int | None) -> None:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.tensors = {}
        for name, whole in whole_tensors(shapes):
            placement = Replicate() if dim is None else Shard(min(dim, whole.ndim - 1))
            self.tensors[name] = distribute_tensor(whole, mesh, [placement], src_data_rank=None).clone()
        self.local = {name: each.to_local() for name, each in self.tensors.items()}
        self.nbytes = sum(each.nbytes for each in self.local.values())
        self._bits = [each.view(torch.int32) for each in self.local.values()]
        self._digest = digest(self._bits)
        self.version = self._newest = 0

    def change(self) -> None:
        """Gives every element a value that it never had, as a training step does."""
        self._newest += 1
        self._move_to(self._newest)

    def wipe(self) -> None:
        torch._foreach_zero_(self._bits)

    def check(self, version: int, who: str) -> None:
        self.version = version
        self._move_to(0)
        if digest(self._bits) != self._digest:
            raise AssertionError(f"{who} restored wrong values")

    def _move_to(self, version: int) -> None:
        torch._foreach_add_(self._bits, version - self.version)
        self.version = version
