"""Imported once by the fork server, so that each rank need not."""

import contextlib
import gc
import importlib

for name in (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "sharded_ckpt.api",
    "lightning.pytorch",
    "accelerate",
    "deepspeed",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.trainer",
    "tests.support.layouts",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)

gc.freeze()  # a collection in a rank would otherwise copy every page of the server
