import errno
import os
from pathlib import Path

import pytest

from sedna_like import Checkpoints
from sedna_like.errors import InputError
from sedna_like.storage.store import open_store, split_location


def test_a_file_url_is_a_folder(tmp_path):
    folder = tmp_path / "my models"
    open_store(folder.as_uri()).put("a", [b"x"])
    assert (folder / "a").read_bytes() == b"x"
    store, name = split_location((folder / "a").as_uri())
    assert store.read(name).tobytes() == b"x"


@pytest.mark.parametrize("location", ["gs://bucket", "file://relative/path"])
def test_other_locations_are_refused(location):
    with pytest.raises(InputError, match="Give a path"):
        open_store(location)


@pytest.mark.parametrize(
    "location", ["s3:/bucket/a", "S3:bucket", Path("s3://bucket/a"), "file:/a"]
)
def test_a_url_that_has_lost_a_slash_is_no_folder(location):
    for function in (open_store, split_location):
        with pytest.raises(InputError, match="has lost a slash"):
            function(location)


@pytest.mark.parametrize("location", ["s3://bucket/prefix", "s3://"])
def test_s3_without_keys_says_which_to_set(location):
    for function in (open_store, split_location):
        with pytest.raises(InputError, match="Set AWS_ACCESS_KEY_ID"):
            function(location)


@pytest.mark.slow
def test_sednas_variables_serve_too(minio, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", minio.environment["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("ACCESS_KEY_ID", minio.environment["AWS_ACCESS_KEY_ID"])
    monkeypatch.setenv("SECRET_ACCESS_KEY", minio.environment["AWS_SECRET_ACCESS_KEY"])
    assert open_store(f"s3://{minio.new_bucket()}").create("a", b"x")


def test_reading_a_job_that_does_not_exist_creates_nothing(tmp_path):
    checkpoints = Checkpoints(tmp_path / "store", "job")
    assert checkpoints.rounds() == []
    with pytest.raises(InputError, match="There are no rounds"):
        checkpoints.load()
    assert not (tmp_path / "store").exists()


def test_a_folder_that_cannot_be_read_is_not_passed_over(tmp_path, monkeypatch):
    def scandir(path, scandir=os.scandir):
        if Path(path).name == "dogs":  # A mode would not stop root.
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    store = open_store(tmp_path)
    store.put("images/dogs/1", [b"x"])
    assert store.walk("absent") == []
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Permission denied"):
        patch.setattr(os, "scandir", scandir)
        store.walk("images")
