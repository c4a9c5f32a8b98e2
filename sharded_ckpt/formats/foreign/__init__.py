"""What the readers of other tools' formats share. Reading one never needs the tool that wrote it."""
