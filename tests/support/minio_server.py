"""Real S3 servers on loopback: MinIO and SeaweedFS."""

import io
import secrets
from contextlib import suppress

import urllib3
from minio import Minio
from minio.error import MinioException

from tests.support.processes import ROOT, Process
from tests.support.waiting import free_address, wait_until


class MinioServer:
    def __init__(self, folder):
        self.address = free_address()
        self._folder = folder
        self._keys = "tester", secrets.token_hex(12)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": self._keys[0],
            "AWS_SECRET_ACCESS_KEY": self._keys[1],
            "AWS_REGION": "us-east-1",
        }
        self.client = Minio(
            endpoint=self.address,
            access_key=self._keys[0],
            secret_key=self._keys[1],
            secure=False,
            region="us-east-1",
        )
        self.start()

    def start(self):
        binary = ROOT / ".tools/bin/minio"
        assert binary.exists(), "MinIO is missing. `make test` installs it."
        settings = dict.fromkeys(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off")
        settings |= {"MINIO_ROOT_USER": self._keys[0], "MINIO_ROOT_PASSWORD": self._keys[1]}
        self.process = Process(
            [binary, "server", self._folder, "--address", self.address], env=settings
        )
        wait_until(self._is_ready, "MinIO")

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(4)}"
        self.client.make_bucket(bucket_name=name)
        return name

    def _is_ready(self):
        assert self.process.popen.poll() is None, self.process.output
        try:
            url = f"http://{self.address}/minio/health/cluster"
            return urllib3.request("GET", url, retries=False).status == 200
        except urllib3.exceptions.HTTPError:
            return False


class SeaweedServer(MinioServer):
    """SeaweedFS in one process: its master, a volume server, its filer and the S3 gateway."""

    def start(self):
        binary = ROOT / ".tools/bin/weed"
        assert binary.exists(), "SeaweedFS is missing. `make test` installs it."
        flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        flags += ["-s3", f"-s3.port={_port(self.address)}", "-s3.port.iceberg=0"]
        parts = ("master", "volume", "filer")
        ports = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        flags += [f"-{name}={_port(free_address())}" for name in (*ports, "s3.port.grpc")]
        # Each bucket takes several volumes, which are small and made only when it is written.
        flags += ["-dir=.", "-volume.max=1000", "-master.volumeSizeLimitMB=64"]
        flags += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        flags += ["-master.raftHashicorp", "-master.electionTimeout=1s"]
        self.process = Process([binary, "server", *flags], self._folder, self.environment)
        wait_until(self._takes_objects, "SeaweedFS")

    def _takes_objects(self):
        assert self.process.popen.poll() is None, self.process.output
        with suppress(urllib3.exceptions.HTTPError, MinioException):
            urllib3.request("GET", f"http://{self.address}/status", retries=False)
            return self.client.put_object(
                bucket_name=self.new_bucket(), object_name="a", data=io.BytesIO(b"a"), length=1
            )


def _port(address):
    return address.rpartition(":")[2]
