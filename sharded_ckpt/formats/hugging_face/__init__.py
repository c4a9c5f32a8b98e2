"""The folders that `from_pretrained` and PEFT open."""
