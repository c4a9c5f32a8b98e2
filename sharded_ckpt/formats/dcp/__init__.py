"""torch.distributed.checkpoint's folders."""
