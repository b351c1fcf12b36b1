"""Runs on a real S3 server, moto's, on loopback."""

import os
import shutil
import threading
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
from harness import assert_identical, interrupted, train

import treadle
from bench.checks.s3_server import BUCKET, DROPPING, KEY, SECRET, UP, client, objects, s3_server
from treadle.cli import main
from treadle.remote import mirror


@pytest.fixture(scope="module")
def server():
    with s3_server() as running:
        yield running


def test_new_machines_continue_a_run_and_its_end_waits_out_an_outage(server, monkeypatch, capsys):
    monkeypatch.setattr(mirror, "PAUSE_SECONDS", 0.05)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)

    def outage(step):
        if step.number == 19:
            server.state.value = DROPPING
            threading.Timer(3, setattr, [server.state, "value", UP]).start()

    def go(hook):
        shutil.rmtree("cache", ignore_errors=True)
        return train(f"s3://{BUCKET}/a/b", hooks=[hook, outage], save=4)

    expected = train("local", save=4)
    assert_identical(interrupted(go, [5, -12]), expected)
    assert "work again" in capsys.readouterr().err
    assert treadle.open(f"s3://{BUCKET}/a/b").checkpoints == [16, 20]
    assert main(["status", f"s3://{BUCKET}/a"]) == 0 and "finished" in capsys.readouterr().out


@pytest.mark.parametrize("secret", [SECRET, quote(SECRET, safe="")], ids=["plain", "quoted"])
def test_credentials_in_the_url_reach_no_file_and_no_message(server, secret, monkeypatch, capsys):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    url = f"s3://{KEY}:{secret}@{BUCKET}/signed{len(secret)}"
    words = ["classify", "--run", url, "--steps", "1", "--batch-size", "4"]
    monkeypatch.setattr("sys.argv", ["treadle", *words])
    assert main(words) == main(["resume", url]) == main(["status", url, "--json"]) == main(["export", url]) == 0
    assert main(["export", f"{url}-2"]) == main(["validate", url]) == 2
    with pytest.raises(treadle.UsageError, match="bucket does not exist") as caught:
        train(f"s3://{KEY}:{secret}@absent/run")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    s3 = client()
    texts = [*capsys.readouterr(), *traceback.format_exception(caught.value), repr(treadle.open(url))]
    contents = [s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in objects(s3)]
    contents += [path.read_bytes() if path.is_file() else b"" for path in Path().rglob("*")]
    contents += map(os.fsencode, [*texts, *objects(s3), *Path().rglob("*")])
    assert not [content for content in contents if b"Secret0123456789" in content]
    assert [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]] == [BUCKET]
