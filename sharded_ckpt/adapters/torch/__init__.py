"""torch's own ways to divide a model: DDP, FSDP, DTensor, ShardedTensor and ZeroRedundancyOptimizer."""
