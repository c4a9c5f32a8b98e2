"""The engine on an S3 server on this machine, beside DCP's fsspec writer and reader and beside torchsnapshot."""

import dataclasses
import inspect
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import pytest

from benchmarks import tables
from benchmarks.contenders import DCP, DCP_THREADED, Ours, peers
from benchmarks.places import Place
from benchmarks.settings import Settings
from benchmarks.states import CASES, RANKS, State, shapes_of
from benchmarks.timing import OURS, interleave, on_ranks
from benchmarks.trials import Entrant
from tests.support.s3 import KEY, SECRET, Bucket, s3_port

__all__ = ["CASES", "measure", "report"]
ONCE = "once"


def measure(case: str, settings: Settings) -> dict[str, Any]:
    home = settings.folder / "server"
    home.mkdir()
    server = contextmanager(inspect.unwrap(s3_port))  # the test suite's fixture, outside pytest
    try:
        with server(SimpleNamespace(mktemp=lambda _: home)) as port:
            bucket = Bucket("benchmark", port)
            bucket.filesystem.call_s3("create_bucket", Bucket=bucket.name)
            return on_ranks(RANKS, _measure, case, bucket, settings)
    except (pytest.skip.Exception, pytest.fail.Exception) as error:
        raise RuntimeError(error.msg) from None


def _measure(case: str, bucket: Bucket, settings: Settings) -> dict[str, Any]:
    options = bucket.options
    # torchsnapshot takes these only from the environment.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=options["endpoint_url"],
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION=options["client_kwargs"]["region_name"],
        AWS_CONFIG_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
    )
    state = State(shapes_of(case, settings.smoke), dim=0)
    contenders = {OURS: Ours(storage_options=options)} | (peers(options) if settings.peers else {})
    if case == "many":  # the peers are bound by Python there, as on a disk, and each one takes minutes
        contenders = {name: each for name, each in contenders.items() if name in (OURS, DCP)}
    trash = settings.folder / "server/data/.minio.sys/tmp/.trash"  # MinIO empties it only every few minutes
    entrants = {
        name: Entrant(each, Place(f"{bucket.url}/{number}", options, trash))
        for number, (name, each) in enumerate(contenders.items())
    }
    saves = interleave(
        {name: partial(each.saving, state) for name, each in entrants.items()},
        settings.heavy_rounds if case == "large" else settings.rounds,
    )
    if DCP_THREADED in entrants:  # its threads only write
        entrants.pop(DCP_THREADED).place.clear()
    loads = interleave({name: partial(each.loading, state) for name, each in entrants.items()}, settings.rounds)
    whole = State(shapes_of(case, settings.smoke), dim=None)
    readers = {OURS: Ours(storage_options=options), ONCE: Ours(storage_options=options, read_from="once")}
    trials = {
        name: partial(dataclasses.replace(entrants[OURS], contender=each).loading, whole)
        for name, each in readers.items()
    }
    replicated = interleave(trials, settings.rounds)
    rows = {"Load as replicas": {OURS: replicated[OURS]}, "Load as replicas, `once`": {OURS: replicated[ONCE]}}
    return {"rows": {"Save": saves, "Load": loads, **rows}}


def report(results: dict[str, Any]) -> str:
    rows = {f"`{case}`: {name}": row for case, result in results.items() for name, row in result["rows"].items()}
    return f"{tables.against_peers('S3', rows)}\n\n{tables.peak_memory(results)}"
