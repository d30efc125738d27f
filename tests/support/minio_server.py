"""A real MinIO server on loopback."""

import secrets

import urllib3
from minio import Minio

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
        self.client = Minio(self.address, *self._keys, secure=False, region="us-east-1")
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
        self.client.make_bucket(name)
        return name

    def _is_ready(self):
        assert self.process.popen.poll() is None, self.process.output
        try:
            url = f"http://{self.address}/minio/health/cluster"
            return urllib3.request("GET", url, retries=False).status == 200
        except urllib3.exceptions.HTTPError:
            return False
