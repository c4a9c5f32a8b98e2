"""The folders that DeepSpeed's `save_checkpoint` writes."""
