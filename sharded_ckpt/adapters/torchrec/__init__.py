"""torchrec's sharded embedding tables and their optimizers."""
