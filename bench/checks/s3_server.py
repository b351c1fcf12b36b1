"""moto's S3 server on loopback, in a process of its own, with outages to order."""

import logging
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

BUCKET, KEY, SECRET = "runs", "made-up-key", "made/up+Secret0123456789"
UP, DROPPING, FAILING = range(3)


class Server:
    """Its flags have no locks, which a killed process could leave taken."""

    def __init__(self) -> None:
        self.state = multiprocessing.RawValue("i", UP)
        self.refused = multiprocessing.RawValue("i", 0)
        """Requests that met an outage."""
        self.hold_at = multiprocessing.RawValue("i", 0)
        """Counts uploads down. The one that brings it to 0 waits, unanswered, for as long as `holding` is set."""
        self.holding = multiprocessing.RawValue("i", 0)

    def serve(self, listener: socket.socket) -> None:
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.disable()
        moto = create_backend_app("s3")

        def application(request: dict[str, Any], respond: Callable[..., Any]) -> Any:
            if state := self.state.value:
                self.refused.value += 1
                if state == DROPPING:
                    request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
                respond("503 Service Unavailable", [("Content-Length", "0"), ("Connection", "close")])
                return []
            if self.hold_at.value and request["REQUEST_METHOD"] == "PUT" and "/writers/" not in request["PATH_INFO"]:
                self.hold_at.value -= 1
                self.holding.value = held = not self.hold_at.value
                while held and self.holding.value:
                    time.sleep(0.005)
            return moto(request, respond)

        make_server("127.0.0.1", 0, application, threaded=True, fd=listener.fileno()).serve_forever()


@contextmanager
def s3_server() -> Iterator[Server]:
    """Inside, s3://runs is an empty bucket on it, and no other endpoint or credentials can be found."""
    server, listener = Server(), socket.create_server(("127.0.0.1", 0))
    others = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    ours = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # so that an outage reaches Treadle
        "no_proxy": "127.0.0.1",
    }
    with listener, patch.dict(os.environ, others | ours, clear=True):
        process = multiprocessing.get_context("fork").Process(target=server.serve, args=[listener], daemon=True)
        process.start()
        try:
            client().create_bucket(Bucket=BUCKET)
            yield server
        finally:
            process.kill()
            process.join()


def client() -> Any:
    import boto3

    return boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])


def objects(s3: Any, prefix: str = "") -> list[str]:
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
    return [each["Key"] for page in pages for each in page.get("Contents", [])]
