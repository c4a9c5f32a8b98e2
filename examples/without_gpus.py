"""What lets two GPU-only strategies run on CPU, so that the recipes can be tried anywhere. A real job needs neither."""


def fsdp_strategy(**kwargs):
    from lightning.pytorch.strategies import FSDPStrategy
    from torch.distributed.fsdp import FullyShardedDataParallel

    class CpuFSDPStrategy(FSDPStrategy):  # Lightning refuses only FSDPStrategy itself on CPU
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)

    return CpuFSDPStrategy(**kwargs)


def allow_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled on first use


def allow_deepspeed_under_accelerate():
    from accelerate import PartialState

    allow_deepspeed()
    PartialState(backend="gloo")  # with no backend named, every rank would take itself for the only one
