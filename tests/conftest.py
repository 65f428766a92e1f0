"""Fixtures that any test may use. No test sees the user's cache, service or AWS settings."""

import os
import shutil
import tempfile
import uuid

import pytest

from fusery_compiler.backends.gpu import nvrtc
from tests import servers
from tests.private_service import PrivateService

_NOT_INHERITED = (
    "FUSERY_URL",
    "FUSERY_TOKEN",
    "FUSERY_STORE",
    "FUSERY_BROKER",
    "FUSERY_TRUSTED_KEYS",
    "FUSERY_SIGNING_KEY",
    "AWS_",
)


def pytest_configure(config):
    """One cache for the whole run, which xdist's workers inherit: a kernel compiles once."""
    nvrtc.library()  # before a test imports PyTorch, whose CUDA build loads another
    if hasattr(config, "workerinput"):
        return
    for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
        del os.environ[name]
    folder = tempfile.mkdtemp(prefix="fusery-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.update(
        FUSERY_CACHE=f"{folder}/cache",
        FUSERY_DATA=f"{folder}/data",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """`fusery serve` on its embedded store and broker. Tests share it, so they must not harm it."""
    with servers.Fusery("serve", tmp_path_factory.mktemp("service")) as running:
        yield running


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with servers.Redis(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.Minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URL of an empty store on MinIO, with the AWS settings that reach it."""
    for name, value in minio.settings.items():
        monkeypatch.setenv(name, value)
    return f"s3://{minio.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A service of the test's own, in this process, with FUSERY_URL and FUSERY_CACHE set for it."""
    with PrivateService(tmp_path / "store", tmp_path / "cache") as running:
        monkeypatch.setenv("FUSERY_URL", running.url)
        monkeypatch.setenv("FUSERY_CACHE", str(running.cache))
        yield running
