"""S3 servers on loopback, and the `bucket` fixture."""

import http.client
import sys
import tempfile
import uuid
from contextlib import closing, contextmanager

import boto3
import pytest
import s3fs

from tests.rigs.proxy import FaultyProxy
from tests.rigs.tools import free_ports, require, server

ACCESS_KEY, SECRET_KEY, REGION = "testing", "testing-secret", "us-east-1"


def aws_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _answers(port, path):
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except OSError:
        return False


@contextmanager
def moto_server():
    """Yields the endpoint URL."""
    (port,) = free_ports(1)
    with server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], lambda: _answers(port, "/")):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def minio_server():
    """Yields the endpoint URL. Unlike moto, MinIO checks credentials."""
    require("minio")
    (port,) = free_ports(1)
    settings = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]
        with server(command, lambda: _answers(port, "/minio/health/cluster"), settings):
            yield f"http://127.0.0.1:{port}"


class Bucket:
    """A new, empty bucket. `client` is boto3, a witness that shares no cache with the code under test."""

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self.client = boto3.client(
            "s3", REGION, endpoint_url=endpoint, aws_access_key_id=ACCESS_KEY, aws_secret_access_key=SECRET_KEY
        )
        self.client.create_bucket(Bucket=self.name)

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", []))

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)


@pytest.fixture(scope="session")
def moto_endpoint():
    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def minio_endpoint():
    with minio_server() as endpoint:
        yield endpoint


def _point_at(endpoint, monkeypatch):
    for name, value in aws_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()  # a cached instance keeps the endpoint that it first saw


@pytest.fixture(params=["moto", pytest.param("minio", marks=pytest.mark.system)])
def bucket(request, monkeypatch):
    """A `Bucket`, with the AWS variables pointing at its server, for this process and those that it starts."""
    endpoint = request.getfixturevalue(f"{request.param}_endpoint")
    _point_at(endpoint, monkeypatch)
    with closing((created := Bucket(endpoint)).client):
        yield created


@pytest.fixture
def proxy(bucket, monkeypatch):
    """A `FaultyProxy` that the AWS variables point at. `bucket.client` still reaches the server directly."""
    with FaultyProxy(bucket.endpoint) as started:
        _point_at(started.endpoint, monkeypatch)
        yield started
