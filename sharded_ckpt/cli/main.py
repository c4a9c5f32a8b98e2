"""The commands' arguments and exit codes. Anything that needs torch is imported once a command runs."""

import json
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer

from sharded_ckpt.cli import screen
from sharded_ckpt.errors import CheckpointError, explain
from sharded_ckpt.options import Options, parse_options

FOUND_SOMETHING, FAILED = 1, 2

app = typer.Typer(
    help="Look inside checkpoints, check them, compare them and convert them. Paths may be URLs.\n\n"
    "Exit status: 0 for success, 1 if verify, diff or doctor finds something, 2 for any other failure.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


Path = Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint of ours or another tool's.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Trust = Annotated[bool, typer.Option("--trust", help="Unpickle any object, which can run the checkpoint's code.")]
Budget = Annotated[str, typer.Option("--memory-budget", metavar="SIZE", help="Memory for data in flight.")]
Entries = Annotated[
    list[str] | None,
    typer.Option("--entry", metavar="NAME", help="Only this entry, such as model or state.model. Repeatable."),
]
Storage = Annotated[
    list[str] | None,
    typer.Option("--storage-option", metavar="KEY=VALUE", help="An argument for a URL's file system. Repeatable."),
]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"sharded-ckpt {version('sharded-ckpt')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # which DeepSpeed's launcher adds
) -> None:
    pass


@app.command()
def inspect(path: Path, as_json: Json = False, storage: Storage = None) -> None:
    """Show the entries, tensors, sizes and layout. Reads no tensor data."""
    with _reporting(as_json):
        options = _options(storage)
        from sharded_ckpt.cli import inspect as command

        screen.show(command.report(path, options), command.render, as_json)


@app.command()
def verify(path: Path, as_json: Json = False, budget: Budget = "256MiB", storage: Storage = None) -> None:
    """Check every checksum, and list all that is damaged or missing."""
    with _reporting(as_json):
        options = _options(storage, budget)
        from sharded_ckpt.cli import verify as command

        screen.show(report := command.report(path, options), command.render, as_json)
    raise typer.Exit(0 if report["ok"] else FOUND_SOMETHING if report["damage"] else FAILED)


@app.command()
def ls(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A folder of checkpoints.")],
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """List checkpoints in save order, with step, size and state."""
    with _reporting(as_json):
        options = _options(storage)
        from sharded_ckpt.cli import ls as command

        screen.show(command.report(folder, options), command.render, as_json)


@app.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, in any format or layout.")],
    entries: Entries = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Replace a prefix of A's parameter names. Repeatable.")
    ] = None,
    as_json: Json = False,
    trust: Trust = False,
    budget: Budget = "256MiB",
    storage: Storage = None,
) -> None:
    """Show the names, shapes and values that differ."""
    with _reporting(as_json):
        options, prefixes = _options(storage, budget, trust=trust), _pairs("--rename", rename)
        from sharded_ckpt.cli import diff as command

        screen.show(report := command.report(a, b, entries or [], prefixes, options), command.render, as_json)
    raise typer.Exit(0 if report["identical"] else FOUND_SOMETHING)


@app.command()
def export(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint of ours or another tool's.")],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The file or folder to write.")],
    target: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="By default, DEST's suffix decides.")
    ] = None,
    entries: Entries = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Cast the weights, such as to bfloat16.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Replace a prefix of parameter names. Repeatable.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite DEST.")] = False,
    shard_size: Annotated[str, typer.Option("--max-shard-size", metavar="SIZE", help="Of each file of hf.")] = "5GB",
    trust: Trust = False,
    budget: Budget = "256MiB",
    storage: Storage = None,
) -> None:
    """Write a checkpoint in a form that stock tools load.

    \b
    pt           the whole tree, for torch.load
    ckpt         a file that Lightning resumes from, optimizer included
    safetensors  the model's weights
    hf           a folder for from_pretrained or PEFT, which a Trainer also resumes from
    accelerate   a folder for Accelerate's load_state
    dcp          a folder for torch.distributed.checkpoint.load
    """
    with _reporting(as_json=False):
        options = _options(storage, budget, trust=trust)
        prefixes, shard_bytes = _pairs("--rename", rename), _size("--max-shard-size", shard_size)
        from sharded_ckpt.cli import export as command

        command.run(source, destination, target, entries or [], dtype, prefixes, shard_bytes, options, force=force)


@app.command()
def doctor(
    path: Annotated[str, typer.Argument(metavar="PATH", help="Where checkpoints will go.")],
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Check this machine or, under a launcher, this cluster: network, storage, devices, a save and a load."""
    with _reporting(as_json):
        options = _options(storage)
        from sharded_ckpt.cli import doctor as command

        warnings.filterwarnings("ignore", message=".* separate disks")  # a check says so
        report, is_stuck = command.report(path, options)
        if report["rank"] == 0 or report["checks"][0]["status"] == command.FAILED:
            screen.show(report, command.render, as_json)
        elif not report["ok"]:
            time.sleep(1)  # a launcher would end rank 0 before it has printed
    if is_stuck:
        os._exit(FOUND_SOMETHING)
    raise typer.Exit(0 if report["ok"] else FOUND_SOMETHING)


def main() -> None:
    # A scheduler's SIGTERM then unwinds like Ctrl-C, and an export removes what it has begun.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="sharded-ckpt")


@contextmanager
def _reporting(as_json: bool) -> Iterator[None]:
    """Warnings and errors become sentences on standard error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("default", module="sharded_ckpt")  # they are output, whatever PYTHONWARNINGS says
        warnings.showwarning = lambda message, *args, **kwargs: screen.note(str(message))
        try:
            yield
        except Exception as error:  # exit status 1, which Python would give, has a meaning here
            message = screen.in_command_terms(explain(error))
            if as_json:
                screen.print_json({"error": message})
            screen.error(message)
            raise typer.Exit(FAILED) from None


def _options(storage: list[str] | None, budget: str = "256MiB", *, trust: bool = False) -> Options:
    arguments: dict[str, Any] = dict(_pairs("--storage-option", storage))
    for key, text in arguments.items():
        if text in ("true", "false") or text.startswith(("{", "[")):
            with suppress(ValueError):
                arguments[key] = json.loads(text)
    return Options(memory_budget=_size("--memory-budget", budget), weights_only=not trust, storage_options=arguments)


def _size(flag: str, text: str) -> int:
    try:
        return parse_options({"memory_budget": text}).memory_budget
    except CheckpointError:
        raise CheckpointError(f"{flag} takes a size such as 256MiB or 5GB, not {text!r}.") from None


def _pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    if not all("=" in each for each in given or ()):
        example = "net.=model. (or net.= to drop the prefix)" if flag == "--rename" else "anon=true"
        raise CheckpointError(f"{flag} takes two parts joined by '=', such as {example}.")
    return dict(each.split("=", 1) for each in given or ())
