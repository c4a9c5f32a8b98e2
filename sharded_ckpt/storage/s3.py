"""A folder in an S3 bucket: parallel multipart uploads, and a commit that is a conditional write."""

import errno
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from sharded_ckpt.storage.base import ByteSink
from sharded_ckpt.storage.remote import SMALLEST_PART, RemoteFolder

_USUAL_PART = 8 * 2**20
_MAX_PARTS_IN_FLIGHT = 6
# S3 allows 10,000 parts, and R2 wants them equal. For a file of unknown size, doubling their size this often reaches
# the largest object from the smallest part.
_PARTS_PER_SIZE = 1000
_MAX_EQUAL_PARTS = 8000  # with room for a size that is only roughly known
_FIXED_PART = 50 * 2**20


class _Upload:
    """One object. Nothing of it is visible until `complete`."""

    def __init__(self, request: Callable[..., Any], memory_budget: int, size: int, *, is_fixed: bool) -> None:
        self._request = request
        self._room = memory_budget // 4  # the HTTP client makes two or three copies of what it sends
        self._part_size = max(SMALLEST_PART, min(_USUAL_PART, self._room // 4))
        self._part_size = max(self._part_size, -(-size // _MAX_EQUAL_PARTS) if size else _FIXED_PART * is_fixed)
        self._grows = not (size or is_fixed)
        self._buffer = bytearray()
        self._id: str | None = None
        self._parts: list[dict[str, Any]] = []
        self._sending: deque[Future[dict[str, Any]]] = deque()

    def write(self, data: memoryview) -> None:
        while len(self._buffer) + len(data) >= self._part_size:
            room = self._part_size - len(self._buffer)
            self._buffer += data[:room]
            data = data[room:]
            self._send_part()
        self._buffer += data

    def complete(self) -> None:
        if self._id is None:
            self._request("put_object", Body=self._buffer)
            return
        if self._buffer:
            self._send_part()
        self._wait_until(0)
        self._request("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self._parts})

    def abort(self) -> None:
        for sending in self._sending:
            sending.exception()  # a part that arrived after the abort could be kept, and billed
        if self._id is not None:
            with suppress(OSError):
                self._request("abort_multipart_upload", UploadId=self._id)

    def _send_part(self) -> None:
        if self._id is None:
            self._id = self._request("create_multipart_upload")["UploadId"]
        number = len(self._parts) + len(self._sending) + 1
        self._sending.append(Future())
        arguments = number, self._buffer, self._sending[-1]
        threading.Thread(target=self._put_part, args=arguments, name="ckpt-upload", daemon=True).start()
        self._buffer = bytearray()
        if self._grows and number % _PARTS_PER_SIZE == 0:
            self._part_size *= 2
        self._wait_until(max(0, min(_MAX_PARTS_IN_FLIGHT, self._room // self._part_size - 1)))

    def _put_part(self, number: int, body: bytearray, result: Future[dict[str, Any]]) -> None:
        try:
            answer = self._request("upload_part", UploadId=self._id, PartNumber=number, Body=body)
            result.set_result(
                {"PartNumber": number} | {k: answer[k] for k in ("ETag", "ChecksumSHA256") if k in answer}
            )
        except BaseException as error:
            result.set_exception(error)
        finally:
            # The client's own reference cycles would hold the part until the next garbage collection.
            with suppress(BufferError):
                body.clear()

    def _wait_until(self, in_flight: int) -> None:
        while len(self._sending) > in_flight:
            self._parts.append(self._sending.popleft().result())


class S3Folder(RemoteFolder):
    _unchanged: dict[str, str] | None = None  # the condition on which `publish` may write

    @contextmanager
    def create(self, name: str, memory_budget: int, size: int = 0) -> Iterator[ByteSink]:
        upload = _Upload(partial(self._request, name), memory_budget, size, is_fixed=self._filesystem.fixed_upload_size)
        try:
            yield upload
            upload.complete()
        except BaseException:
            upload.abort()
            raise

    def watch(self, name: str) -> None:
        info = self._info(self / name)
        self._unchanged = {"IfMatch": info["ETag"]} if info and info.get("ETag") else {"IfNoneMatch": "*"}

    def publish(self, claim: str, name: str, data: bytes) -> None:
        if self.size(claim) is None:
            raise FileNotFoundError(self / claim)
        try:
            self._request(name, "put_object", Body=data, **(self._unchanged or {}))
            self.publishes_late = False
        except OSError as error:
            if error.errno == errno.ENOSYS:
                self._request(name, "put_object", Body=data)
            elif _code_of(error) not in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                raise
            elif self.read(name, len(data) + 1) != data:  # equal if our own write was retried after it had worked
                raise FileNotFoundError(self / claim) from error
        self.discard(claim)

    def abort_uploads(self, abandoned: Callable[[str], bool]) -> None:
        bucket, prefix, _ = self._filesystem.split_path(self / "name")
        prefix = prefix.removesuffix("name")
        page: dict[str, Any] = {"IsTruncated": True}
        while page.get("IsTruncated"):
            markers = {key: page[f"Next{key}"] for key in ("KeyMarker", "UploadIdMarker") if page.get(f"Next{key}")}
            # Of the whole bucket: MinIO takes a prefix to be a whole key.
            page = self._call(self._filesystem.call_s3, self.path, "list_multipart_uploads", Bucket=bucket, **markers)
            for upload in page.get("Uploads", ()):
                if upload["Key"].startswith(prefix) and abandoned(name := upload["Key"].removeprefix(prefix)):
                    with suppress(FileNotFoundError):
                        self._request(name, "abort_multipart_upload", UploadId=upload["UploadId"])

    def _request(self, name: str, operation: str, **arguments: Any) -> Any:
        """Through s3fs, which adds the user's options, such as encryption, and retries."""
        bucket, key, _ = self._filesystem.split_path(self / name)
        return self._call(self._filesystem.call_s3, self / name, operation, Bucket=bucket, Key=key, **arguments)


def _code_of(error: BaseException | None) -> str | None:
    while error is not None and not hasattr(error, "response"):
        error = error.__cause__
    return getattr(error, "response", {}).get("Error", {}).get("Code")  # type: ignore[no-any-return]
