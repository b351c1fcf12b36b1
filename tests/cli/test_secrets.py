"""Planted secrets must be in no byte of a run's folder or its report."""

import json
import random
import subprocess
import sys
from base64 import b64encode
from pathlib import Path
from uuid import UUID

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.runs.redaction import command, masked, redacted

PLACES = "environment untracked remote dotenv nested yaml literal issued flag joined config url query header"
SECRET = {place: f"{place}Zq7{'x' * 30}" for place in PLACES.split()}
ADDRESS = f"https://ada:{SECRET['url']}@example.invalid/d.zip?v=2&sig={SECRET['query']}"


def git(*arguments):
    settings = ["-c", "user.name=Ada", "-c", "user.email=ada@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *settings, *arguments], check=True, capture_output=True)


def train(config, steps=2, **keywords):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    keywords |= {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "batch_size": 1, "quiet": True, "run": "run"}
    return treadle.fit(model, lambda m, x: m(x).mean(), torch.ones(2, 1), steps=steps, config=config, **keywords)


def leaks(folder):
    contents = {path.name: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
    assert contents
    return [(name, place) for name in contents for place in SECRET if SECRET[place].encode() in contents[name]]


@pytest.fixture
def repository(monkeypatch):
    """A checkout with secrets in many places. The working directory is a folder inside it."""
    changes = {
        ".env": f"ANYTHING={SECRET['dotenv']}",
        "code/.ENV.local": f"ANYTHING={SECRET['nested']}",
        "code/settings.yaml": f"db:\n  password: {SECRET['yaml']}",
        "train.py": f"rate = 0.25\nAPI_KEY = '{SECRET['literal']}'\nlogin('hf_{SECRET['issued']}')",
    }
    Path("code").mkdir()
    for name in changes:
        Path(name).touch()
    git("init")
    git("add", "--force", ".")
    git("commit", "--no-verify", "-m", "Start")
    git("remote", "add", "origin", f"https://ada:{SECRET['remote']}@example.invalid/a.git")
    for name, text in (changes | {"code/notes.txt": SECRET["untracked"]}).items():
        Path(name).write_text(text)
    monkeypatch.chdir("code")
    monkeypatch.setenv("HUB_TOKEN", SECRET["environment"])
    flags = ["--token", SECRET["flag"], f"--db-password={SECRET['joined']}", "--auth", SECRET["environment"]]
    monkeypatch.setattr(sys, "argv", ["train.py", *flags, "--data", ADDRESS, "--rate", "0.25"])


def test_a_failed_run_and_its_report_hold_no_secret(repository):
    def fail(step):
        if step.number == 2:
            given = [SECRET[place] for place in ("environment", "flag", "joined")]
            raise OSError(f"401 from {ADDRESS} with {given} and { ({'Authorization': 'Bearer ' + SECRET['header']}) }")

    with pytest.raises(OSError, match=SECRET["flag"]):
        train({"hub": {"apiKey": SECRET["config"]}, "data": ADDRESS}, hooks=[fail], save=1)
    page = treadle.report("run").read_text()
    run = treadle.open("run")
    assert run.checkpoints and leaks("run") == []
    assert "401 from https://***@example.invalid/d.zip?v=2&sig=***" in run.error
    assert "+rate = 0.25" in run.provenance["git"]["diff"] and "rate = 0.25" not in page
    assert "--rate 0.25" in page and "with uncommitted changes" in page


def test_a_job_does_not_repeat_a_secret_from_its_error(repository):
    Path("script.py").write_text("import os\nraise OSError(f\"refused {os.environ['HUB_TOKEN']}\")")
    done = subprocess.run(
        [sys.executable, "-m", "treadle", "sweep", "jobs", "--script", "script.py", "rate=1"], capture_output=True
    )
    assert done.returncode and "refused ***" in next(Path("jobs").glob("*.log")).read_text()
    assert leaks("jobs") == []


def test_a_new_token_is_no_change_even_to_a_run_that_stored_the_old_one():
    train({"token": SECRET["config"], "data": ADDRESS})
    assert "neither stored nor compared: token, data." in Path("run/log.txt").read_text()
    record = json.loads(Path("run/run.json").read_text())
    record["identity"] |= {"config.token": SECRET["config"], "config.data": ADDRESS}
    Path("run/run.json").write_text(json.dumps(record))
    assert train({"token": SECRET["flag"], "data": ADDRESS}, steps=3).step == 3
    with pytest.raises(treadle.Changed, match="v=3"):
        train({"token": SECRET["flag"], "data": ADDRESS.replace("v=2", "v=3")}, steps=3)


def test_what_only_sounds_like_a_secret_is_kept(monkeypatch):
    config = {
        "eos_token": "<|endoftext|>",
        "max_tokens": 4096,
        "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "image_key": "observation.images.camera1",
        "model": "hf_pretrained_gpt2_with_a_rather_long_name",
        "data": ["abfs://container@account/data", "https://example.invalid/a@2x.png?version=2"],
        "line": "token = self.tokenizer.eos_token",
        "pad_token": "reserved_special_token_0",
        "DATA_KEY": "datasets/2024/train-v2.parquet",
        "cache": {"key": "ImageNet-224-v2-aug3", "folder": "/data/key=2024-01-01/part/x.npz"},
        "corpus": "sk-wikipedia-2024-cleaned-and-deduplicated",
    }
    assert masked(config) == config
    monkeypatch.setattr(sys, "argv", ["a.py", "--pad-token", "<pad>", "--secret", "--seed=1", "--password", "a"])
    assert command() == [*sys.argv[:-1], "***"] and redacted("a loss") == "a loss"


@pytest.mark.parametrize(
    "line",
    [
        'token: str = "X"',
        "password: str | None = 'X'",
        'if password == "X":',
        "python train.py --hub-token X --seed 1",
        "Command ['login', '--password', 'X'] failed",
        "SECRET_KEY = 'X'",
    ],
)
def test_a_secret_is_masked_as_code_and_scripts_spell_it(line):
    assert masked(line.replace("X", SECRET["literal"])) == line.replace("X", "***")


def test_random_tokens_do_not_pass_for_words():
    draw = random.Random(0).randbytes
    tokens = [token for _ in range(300) for token in (str(UUID(bytes=draw(16))), b64encode(draw(30)).decode())]
    assert masked({"token": tokens, "api_key": "team-key-2024-spring"}) == {"token": ["***"] * 600, "api_key": "***"}


@given(st.lists(st.sampled_from(["password", "token", "--", "=", ": ", '"', "'", "https://", "@", " ", "a", "A1" * 8])))
def test_masking_twice_changes_nothing(words):
    assert masked(once := masked("".join(words))) == once


def test_a_validators_error_is_masked():
    def loss(model, batch):
        raise OSError(f"cannot reach {ADDRESS}")

    run = train({})
    with pytest.raises(OSError, match="cannot reach"):
        treadle.follow(run, torch.nn.Linear(1, 1), loss, torch.ones(2, 1), quiet=True)
    stored = Path("run/validation/valid/status.json").read_text()
    assert "cannot reach" in stored and not any(secret in stored for secret in SECRET.values())
