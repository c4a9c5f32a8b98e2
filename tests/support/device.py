"""A simulated GPU, for a rank of its own. It is host memory that Python is told is CUDA's, and its work finishes late.

A kernel, an upload and a non-blocking download all wait in one queue until somebody synchronises, so code that forgets
to wait sees the old values.
"""

import contextlib
import threading
import types

import torch

CUDA = torch.device("cuda", 0)


class Device:
    def __init__(self, pinning_limit=2**40):
        self.queue, self.pinned, self.tensors, self.waits = [], {}, {}, 0
        self._pinning_limit, self._streams = pinning_limit, {}
        base, empty = torch._C.TensorBase, torch.empty

        def place(tensor, device):
            return self.put(tensor) if device is not None and torch.device(device).type == "cuda" else tensor

        def copy(target, source, non_blocking=False):
            if self.holds(target) and not self.holds(source):
                values = source.clone()
                self.later(lambda: base.copy_(target, values))
            elif non_blocking and self.holds(source):
                self.later(lambda: base.copy_(target, source))
            else:
                base.copy_(target, source)
            return target

        def to(tensor, *args, **kwargs):
            is_a_move = args and isinstance(args[0], torch.device | str)
            return place(tensor.clone(), args[0]) if is_a_move else base.to(tensor, *args, **kwargs)

        def allocate(*size, device=None, pin_memory=False, **kwargs):
            made = empty(*size, **kwargs)
            if pin_memory and made.nbytes > pinning_limit:
                raise RuntimeError("CUDA error: out of memory")
            return place(made, device)

        torch.Tensor.is_cuda = property(self.holds)
        torch.Tensor.is_cpu = property(lambda tensor: not self.holds(tensor))
        torch.Tensor.device = property(lambda tensor: CUDA if self.holds(tensor) else base.device.__get__(tensor))
        torch.Tensor.copy_, torch.Tensor.to, torch.empty = copy, to, allocate
        torch.cuda.synchronize, torch.cuda.set_device = self.synchronize, lambda device: None
        torch.cuda.Stream, torch.cuda.stream = lambda device: object(), self._use_stream
        runtime = types.SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self.pinned.pop)
        torch.cuda.cudart = lambda: runtime

    def put(self, tensor):
        self.tensors[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.tensors

    def later(self, kernel):
        self.queue.append(kernel)

    def synchronize(self, device=None):
        self.waits += 1
        with torch.inference_mode():
            while self.queue:
                self.queue.pop(0)()

    def is_on_default_stream(self):
        return not self._streams.get(threading.get_ident())

    @contextlib.contextmanager
    def _use_stream(self, stream):
        (streams := self._streams.setdefault(threading.get_ident(), [])).append(stream)
        try:
            yield
        finally:
            streams.pop()

    def _pin(self, address, size, flags):
        if size > self._pinning_limit:
            return 2
        self.pinned[address] = size
        return 0
