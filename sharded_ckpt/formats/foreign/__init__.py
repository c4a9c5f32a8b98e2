"""Other tools' checkpoints as sources. Reading one never needs the tool that wrote it."""
