"""Runs the command in this process, and damages files for it to find."""

import json

from typer.testing import CliRunner

from sharded_ckpt.cli.main import app


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_json(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status).stdout)


def refusal(*arguments):
    """The one line that a mistake gets."""
    result = cli(*arguments, status=2)
    *notes, line = result.stderr.splitlines()
    assert line.startswith("Error: ") and not result.stdout and all(each.startswith("Note: ") for each in notes)
    return line


def flip(path, position=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * position)] ^= 0xFF
    path.write_bytes(data)


def data_files(folder):
    return sorted(folder.glob("sharded-*.safetensors"))
