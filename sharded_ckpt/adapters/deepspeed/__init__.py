"""DeepSpeed's engine and its ZeRO optimizers."""
