"""A bucket on a real S3 server."""

import collections
import threading
import time

import torch

import sharded_ckpt
from tests.storage.states import loaded_step, save, table
from tests.support import ranks
from tests.support.ranks import error_of, the_same
from tests.support.s3 import HANG_UP, Proxy

MiB = 2**20
ROWS = 130_000  # 32 MiB


def is_part(request):
    return "partNumber" in request.path


def is_commit(request):
    return request.method == "PUT" and request.path.endswith(".json")


class Overlap:
    """A proxy's rule that holds some requests until three overlap, and notes how many it held at once."""

    def __init__(self, selects):
        self.selects, self.now, self.most, self.lock = selects, 0, 0, threading.Lock()

    def __call__(self, request):
        if self.selects(request):
            with self.lock:
                self.now += 1
                self.most = max(self.most, self.now)
            deadline = time.monotonic() + 1
            while self.most < 3 and time.monotonic() < deadline:
                time.sleep(0.01)
            with self.lock:
                self.now -= 1


def test_a_bucket_works_for_save_load_listing_and_removal(bucket):
    options, run = {"storage_options": bucket.options}, f"{bucket.url}/a run [1]*"
    bucket.filesystem.pipe_file(f"{run}/b/notes.txt", b"mine")

    def first():
        assert sharded_ckpt.latest(run, **options) is None
        for step, name in enumerate("bab", 1):
            save(f"{run}/{name}/", step, **options)

    def second():
        steps = [loaded_step(sharded_ckpt.latest(run, **options), **options)]
        sharded_ckpt.remove(f"{run}/b", **options)
        return [*steps, loaded_step(sharded_ckpt.latest(run, **options), read_from="rank0", **options)]

    ranks.run(2, first)
    assert len(bucket.keys()) == 7, "two manifests, their two files each, and the user's own"
    assert ranks.run(3, second) == [[3, 2]] * 3
    sharded_ckpt.verify(f"{run}/a", **options)
    assert torch.equal(sharded_ckpt.read(f"{run}/a", **options)["sharded"], table(2))
    sharded_ckpt.remove(f"{run}/a", **options)
    assert bucket.keys() == ["a run [1]*/b/notes.txt"]


def test_parts_are_written_in_parallel_within_the_budget(bucket):
    with Proxy(bucket, Overlap(is_part)) as proxy:
        save(bucket.url, 1, ROWS, storage_options=proxy.bucket.options, memory_budget="64MiB")
    sizes = [request.size for request in proxy.requests if is_part(request)]
    assert len(sizes) == 7 and proxy.rule.most > 1 and proxy.rule.most * max(sizes) <= 16 * MiB
    assert loaded_step(bucket.url, ROWS, storage_options=bucket.options) == 1


def test_ranks_read_their_own_ranges_in_parallel(bucket):
    def ranges(request):
        first, _, last = request.headers.get("Range", "bytes=0-0").removeprefix("bytes=").partition("-")
        return int(last) - int(first)

    save(bucket.url, 1, ROWS, storage_options=bucket.options)
    with Proxy(bucket, Overlap(lambda request: ranges(request) > 2 * MiB and "rank-" in request.path)) as proxy:
        assert ranks.run(2, loaded_step, bucket.url, ROWS, storage_options=proxy.bucket.options) == [1, 1]
    assert all("Range" in each.headers for each in proxy.requests if each.method == "GET" and "sharded" in each.path)
    for_data = [each for each in proxy.requests if each.path.endswith(".safetensors")]
    assert ROWS * 256 < sum(map(ranges, for_data)) < 1.5 * ROWS * 256, "each rank fetches its half, rounded to blocks"
    assert proxy.rule.most > 2


def test_a_failed_upload_is_aborted_and_the_old_checkpoint_stays(bucket):
    options = {"storage_options": bucket.options}
    save(bucket.url, 1, **options)
    keys = bucket.keys()
    with Proxy(
        bucket, lambda request: 403 if "00001" in request.path and "Number=2" in request.path else None
    ) as proxy:
        through_proxy = {"storage_options": proxy.bucket.options, "memory_budget": "32MiB"}
        message = the_same(ranks.run(2, error_of, save, bucket.url, 2, ROWS, **through_proxy))
    assert "on rank 1" in message and "AccessDenied" in message and "rank-00001.safetensors" in message
    assert bucket.keys() == keys and not bucket.unfinished_uploads()
    assert loaded_step(bucket.url, **options) == 1


def test_throttling_and_broken_connections_are_retried(bucket):
    seen = collections.Counter()

    def unreliable(request):
        kind = request.method, is_part(request), is_commit(request), "Range" in request.headers
        seen[kind] += 1
        if is_commit(request):
            return HANG_UP if seen[kind] == 1 else None  # it has worked, but we are not told
        return {1: 503, 3: HANG_UP, 5: 500}.get(seen[kind]) if any(kind[1:]) else None

    with Proxy(bucket, unreliable) as proxy:
        save(bucket.url, 1, ROWS, storage_options=proxy.bucket.options, memory_budget="32MiB")
        assert loaded_step(bucket.url, ROWS, storage_options=proxy.bucket.options) == 1
    assert sum(map(is_commit, proxy.requests)) == 2 and sum(map(is_part, proxy.requests)) == 7 + 3


def test_a_commit_that_another_job_overtakes_is_refused(bucket):
    """The slow job has checked its claim, and its manifest is on the wire, when the other clears its files away."""

    def overtake(request):
        if is_commit(request):
            save(bucket.url, 3, storage_options=bucket.options)

    for _ in ("a new path", "an overwrite"):
        with Proxy(bucket, overtake) as proxy:
            (message,) = ranks.run(1, error_of, save, bucket.url, 2, storage_options=proxy.bucket.options)
        assert "another job" in message
        assert loaded_step(bucket.url, storage_options=bucket.options) == 3 and len(bucket.keys()) == 2


def test_a_server_without_conditional_writes_works(bucket):
    with Proxy(bucket, lambda request: 501 if "If-None-Match" in request.headers else None) as proxy:
        ranks.run(1, lambda options: save(bucket.url, 1, storage_options=options), proxy.bucket.options)
    assert loaded_step(bucket.url, storage_options=bucket.options) == 1


def test_a_wrong_bucket_or_key_is_a_clear_error(bucket):
    message = error_of(save, f"{bucket.url}-typo/run", 1, storage_options=bucket.options)
    assert "bucket does not exist" in message and not bucket.filesystem.exists(f"{bucket.name}-typo")
    save(f"{bucket.url}/run/ckpt", 1, storage_options=bucket.options)
    wrong = bucket.options | {"secret": "mistyped"}
    assert "PermissionError" in error_of(sharded_ckpt.latest, f"{bucket.url}/run", storage_options=wrong)
    assert "PermissionError" in error_of(loaded_step, f"{bucket.url}/run/ckpt", storage_options=wrong)
