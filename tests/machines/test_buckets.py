"""What buckets allow and need. CONTRIBUTING.md says how to run Google's and Azure's clients against emulators."""

import os
import uuid

import pytest
import torch

import sharded_ckpt
from sharded_ckpt.storage import s3
from tests.storage.states import loaded_step, save
from tests.support import ranks
from tests.support.s3 import Proxy, bucket, s3_port  # noqa: F401

MIB = 2**20


@pytest.mark.filterwarnings("ignore:.*could not be deleted")
@pytest.mark.parametrize("portable", [False, True])
def test_a_role_that_may_not_delete_saves_and_overwrites(bucket, portable):  # noqa: F811
    with Proxy(bucket, lambda request: 403 if request.method == "DELETE" else None) as proxy:
        options = {"storage_options": proxy.bucket.options}
        sharded_ckpt.Checkpointer(f"{bucket.url}/run", **options)
        for step in (1, 2):
            save(path := f"{bucket.url}/run/last.pt", step, portable=portable, **options)
            assert loaded_step(path, **options) == step


@pytest.mark.parametrize(("is_fixed", "size_is_known"), [(True, False), (False, True)])
def test_the_parts_of_an_upload_are_equal(monkeypatch, is_fixed, size_is_known):
    def request(operation, **arguments):
        sizes.update({arguments["PartNumber"]: len(arguments["Body"])} if operation == "upload_part" else {})
        return {"UploadId": "1", "ETag": "1"}

    monkeypatch.setattr(s3, "_PARTS_PER_SIZE", 1)
    sizes, upload = {}, s3._Upload(request, 256 * MIB, 160 * MIB * size_is_known, is_fixed=is_fixed)
    for _ in range(160):
        upload.write(memoryview(bytes(MIB)))
    upload.complete()
    assert len(sizes) > 3 and len({sizes[each] for each in range(1, len(sizes))}) == 1


def test_equal_parts_are_few_enough_for_the_largest_object():
    assert s3._Upload(None, 0, 5 * 2**40, is_fixed=False)._part_size * 9000 > 5 * 2**40


def test_a_data_file_is_opened_with_two_requests(bucket):  # noqa: F811
    sharded_ckpt.save(f"{bucket.url}/ckpt", {"weights": torch.ones(MIB)}, storage_options=bucket.options)
    with Proxy(bucket) as proxy:
        sharded_ckpt.load(f"{bucket.url}/ckpt", {"weights": torch.zeros(MIB)}, storage_options=proxy.bucket.options)
    assert [each.method for each in proxy.requests if ".safetensors" in each.path] == ["GET"] * 3  # the last for data


def emulated(protocol):
    """A new bucket's URL and its options."""
    import fsspec

    port, name = os.environ[f"SHARDED_CKPT_{protocol.upper()}_PORT"], uuid.uuid4().hex
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "token": "anon", "project": "test"}
    if protocol == "az":
        endpoint = f"http://127.0.0.1:{port}/test"
        options = {"connection_string": f"AccountName=test;AccountKey=a2V5;BlobEndpoint={endpoint};"}
    fsspec.filesystem(protocol, **options).mkdir(name)
    return f"{protocol}://{name}", options


@pytest.mark.parametrize("protocol", ["az", "gs"])
@pytest.mark.parametrize("portable", [False, True])
def test_other_clouds(protocol, portable):
    if f"SHARDED_CKPT_{protocol.upper()}_PORT" not in os.environ:
        pytest.skip("needs an emulator")
    url, options = emulated(protocol)
    given, rows = {"storage_options": options, "memory_budget": "20MiB"}, 50_000

    def saving():
        assert sharded_ckpt.latest(f"{url}/run", **given) is None
        for name, step in (("a", 1), ("b", 2), ("b", 3)):
            save(f"{url}/run/{name}.pt", step, rows, portable=portable, **given)

    def loading():
        steps = [loaded_step(path := sharded_ckpt.latest(f"{url}/run", **given), rows, **given)]
        sharded_ckpt.remove(path, **given)
        return [*steps, loaded_step(sharded_ckpt.latest(f"{url}/run", **given), rows, read_from="once", **given)]

    ranks.run(2, saving)
    assert ranks.run(3, loading) == [[3, 1]] * 3
