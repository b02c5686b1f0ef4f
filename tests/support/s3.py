"""A real S3 server, SeaweedFS, on loopback. A test module imports the fixtures `s3_server` and `bucket`."""

import contextlib
import dataclasses
import json
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support.ports import free_port
from tests.support.programs import require_program
from tests.support.waiting import wait_until

_KEY, _SECRET, _REGION = "test-key", "test-secret", "us-east-1"
_PARTS = ("master", "volume", "filer", "s3")


@dataclasses.dataclass(frozen=True)
class S3Server:
    """Where the server listens, and how a client reaches it."""

    port: int

    @property
    def environment(self):
        """With these, a plain `s3://` path means this server, and no client asks for a metadata service."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_REGION": _REGION,
            "AWS_DEFAULT_REGION": _REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def filesystem(self, **options):
        from pyarrow.fs import S3FileSystem

        return S3FileSystem(
            access_key=_KEY, secret_key=_SECRET, region=_REGION,
            endpoint_override=f"http://127.0.0.1:{self.port}", **options,
        )  # fmt: skip

    def new_bucket(self, warm=False):
        """A `warm` one holds a file. The first write to a bucket takes many seconds on a busy machine."""
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.filesystem(allow_bucket_creation=True).create_dir(name)
        if warm:
            with self.filesystem().open_output_stream(f"{name}/warm") as stream:
                stream.write(bytes(4096))
        return name

    def keys(self, bucket):
        """The keys of a bucket's files, sorted."""
        from pyarrow.fs import FileSelector

        found = self.filesystem().get_file_info(FileSelector(bucket, recursive=True))
        return sorted(info.path.removeprefix(f"{bucket}/") for info in found if info.is_file)


def _command(weed, folder, s3_port):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = ["master.port", "volume.port", "filer.port", *(f"{part}.port.grpc" for part in _PARTS)]
    ports = {s3_port}
    while len(ports) <= len(names):
        ports.add(free_port())
    return [
        weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
        *(f"-{name}={port}" for name, port in zip(names, ports - {s3_port}, strict=True)),
        "-master.electionTimeout=200ms", "-master.heartbeatInterval=50ms", "-master.volumeSizeLimitMB=256",
        "-volume.max=2000", "-volume.minFreeSpace=0", "-volume.preStopSeconds=0",
        "-filer", f"-filer.localSocket={folder}/filer.sock",
        "-s3", f"-s3.port={s3_port}", "-s3.port.iceberg=0", f"-s3.localSocket={folder}/s3.sock",
        f"-s3.config={folder}/s3.json",
    ]  # fmt: skip


def _stores_a_file(server):
    from pyarrow.fs import AwsStandardS3RetryStrategy

    filesystem = server.filesystem(allow_bucket_creation=True, retry_strategy=AwsStandardS3RetryStrategy(1))
    with contextlib.suppress(OSError):
        filesystem.create_dir("ready")
        with filesystem.open_output_stream("ready/file") as stream:
            stream.write(b"x")
        return True
    return False


@contextlib.contextmanager
def running_server():
    """Sets the `AWS_*` variables for as long as it runs."""
    weed, server = require_program("weed"), S3Server(free_port())
    with tempfile.TemporaryDirectory(prefix="s3-") as name, pytest.MonkeyPatch.context() as patch:
        for variable, value in server.environment.items():
            patch.setenv(variable, value)
        folder = Path(name)
        with (folder / "log").open("wb") as log:
            command = _command(weed, folder, server.port)
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            wait_until(lambda: process.poll() is not None or _stores_a_file(server), 120, "SeaweedFS")
            assert process.poll() is None, (folder / "log").read_text()
            yield server
        finally:
            process.kill()
            process.wait()
            for flag in command:  # SeaweedFS has no option for where these sockets go.
                part, is_grpc, port = flag.lstrip("-").partition(".port.grpc=")
                if is_grpc:
                    Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def s3_server():
    """Sets the `AWS_*` variables for the module. Ask for it before the fixture that starts a cluster."""
    with running_server() as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    """The name of a new, empty bucket."""
    return s3_server.new_bucket()
