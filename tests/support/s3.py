"""A real S3 server on 127.0.0.1, and a proxy in front of it that records requests and can make them fail."""

import contextlib
import fcntl
import http.client
import http.server
import os
import shutil
import subprocess
import threading
import time
import uuid
from typing import NamedTuple

import pytest

from tests.support.ranks import ROOT, free_port

KEY, SECRET = "test-key", "test-secret"
_PREFIX = ROOT / ".venv" / "s3-server"


class Bucket(NamedTuple):
    name: str
    port: int

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def options(self):
        """For `storage_options`."""
        endpoint = f"http://127.0.0.1:{self.port}"
        return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}}

    @property
    def filesystem(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def keys(self):
        return sorted(key.partition("/")[2] for key in self.filesystem.find(self.name))

    def unfinished_uploads(self):
        return [upload["Key"] for upload in self.filesystem.list_multipart_uploads(self.name)]


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs an S3 server: {reason}")


def _obtain_server():
    if found := shutil.which("minio"):
        return found
    installed = _PREFIX / "installed"
    _PREFIX.parent.mkdir(exist_ok=True)
    with open(_PREFIX.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's other workers want it too
        if not installed.exists():
            installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if installer is None:
                _unavailable("put minio on PATH, or micromamba, which installs it from conda-forge")
            shutil.rmtree(_PREFIX, ignore_errors=True)
            command = [installer, "create", "-y", "-p", _PREFIX, "--override-channels", "-c", "conda-forge"]
            try:
                subprocess.run([*command, "minio-server"], check=True, capture_output=True, text=True, timeout=240)
            except subprocess.SubprocessError as error:
                _unavailable(f"{installer} could not install minio-server: {str(error.stderr or error)[-500:]}")
            installed.touch()
    return _PREFIX / "bin" / "minio"


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 5)) as probe:
        probe.request("GET", "/minio/health/cluster")
        return probe.getresponse().status == 200
    return False


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    program, home, port = _obtain_server(), tmp_path_factory.mktemp("s3"), free_port()
    variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    with open(home / "log", "w") as log:
        server = subprocess.Popen(
            [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", home / "data"],
            env={"PATH": os.environ["PATH"], "HOME": str(home), **variables},
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + 120
        while not _is_ready(port):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.1)
        yield port
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(home)


@pytest.fixture
def bucket(s3_port):
    """A new, empty bucket. Import `s3_port` along with it."""
    made = Bucket(f"test-{uuid.uuid4().hex[:12]}", s3_port)
    made.filesystem.call_s3("create_bucket", Bucket=made.name)
    return made


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    size: int


HANG_UP = "hang up"  # once the server has acted, and half of its answer's body has been passed on
_ERROR_CODES = {403: "AccessDenied", 500: "InternalError", 501: "NotImplemented", 503: "SlowDown"}


class Proxy(http.server.ThreadingHTTPServer):
    """`rule(request)` may wait, and gives None to pass the request on, a status to refuse it with, or HANG_UP."""

    request_queue_size = 64

    def __init__(self, bucket, rule=lambda request: None):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream = bucket.port
        self.bucket = bucket._replace(port=self.server_port)
        self.rule = rule
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, dict(self.headers), len(body))
        self.server.requests.append(request)
        outcome = self.server.rule(request)
        if outcome in _ERROR_CODES:
            code = _ERROR_CODES[outcome]
            status, content = outcome, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            headers = [("Content-Length", len(content))]
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, request.headers)
                answer = upstream.getresponse()
                status, content = answer.status, answer.read()
            headers = [pair for pair in answer.getheaders() if pair[0] not in ("Transfer-Encoding", "Date", "Server")]
            if answer.getheader("Content-Length") is None:
                headers.append(("Content-Length", len(content)))
        if outcome == HANG_UP:
            self.close_connection = True
            if not content:
                return
            content = content[: len(content) // 2]
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass
