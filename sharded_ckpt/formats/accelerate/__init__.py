"""The folders of Accelerate's `save_state` and of transformers.Trainer."""
