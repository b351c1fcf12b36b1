import json
import subprocess
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.cli import commands, main, run_recipe
from treadle.cli.flags import as_flags, read_flags
from treadle.recipes.settings import build
from treadle.recipes.training import Training

BOMB = ["&a0 [1]", *(f"&a{level + 1} [{', '.join([f'*a{level}'] * 9)}]" for level in range(12))]


@dataclass(kw_only=True)
class Net:
    hidden_size: int = 8
    """Units, 100% of them."""


@dataclass(kw_only=True)
class Toy(Training):
    PRESETS: ClassVar = {"paper": {"rate": 0.5, "net": {"hidden_size": 64}, "steps": 7}}
    epochs: int | None = 3
    rate: float = 0.1
    kind: Literal["a", "b"] = "a"
    primer: str | None = None
    periods: tuple[int, ...] = (1, 2)
    samples: int = field(default=1, compare=False)
    net: Net = field(default_factory=Net)


@dataclass(kw_only=True)
class Look:
    run: Path = field(metadata={"positional": True})
    files: list[Path] = field(metadata={"positional": True})
    top: int = 1


@pytest.fixture
def toy(monkeypatch):
    """Adds two commands that note their settings, and then raise `toy.error` if there is one."""
    module = types.SimpleNamespace(settings=None, error=None)

    def train(settings: Toy):
        module.settings = settings
        if module.error:
            raise module.error
        return "a run"

    def look(settings: Look):
        module.settings = settings

    module.train, module.look = train, look
    monkeypatch.setitem(sys.modules, "toy", module)
    monkeypatch.setitem(commands.COMMANDS, "toy train", ("toy:train", "Train"))
    monkeypatch.setitem(commands.COMMANDS, "toy look", ("toy:look", "Look"))
    return module


def refusal(capsys, *arguments):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_flags_take_their_settings_types(toy):
    flags = "--batch-size 5 --rate 1e-4 --net.hidden-size 3 --quiet --compile false --periods 2 4 --keep all"
    assert main(["toy", "train", *flags.split(), "--allow", "a", "--allow", "b", "--primer", "# 12"]) == 0
    assert toy.settings == Toy(
        batch_size=5,
        rate=1e-4,
        net=Net(hidden_size=3),
        quiet=True,
        compile=False,
        periods=(2, 4),
        keep="all",
        allow=["a", "b"],
        primer="# 12",
    )


def test_flags_may_stand_between_positionals(toy, capsys):
    assert main(["toy", "look", "r", "a.png", "--top", "2", "[1].png", "12"]) == 0
    assert toy.settings == Look(run=Path("r"), files=[Path("a.png"), Path("[1].png"), Path("12")], top=2)
    assert "FILES must be given" in refusal(capsys, "toy", "look", "r")


def test_a_shell_pattern_may_give_hundreds_of_files(toy):
    names = [f"{number}.png" for number in range(250)]
    assert main(["toy", "look", "r", *names]) == 0
    assert toy.settings.files == list(map(Path, names))


def test_flags_beat_the_config_which_beats_the_preset(toy):
    Path("c.yaml").write_text("rate: 1e-4\nbatch-size: 9\nseed: 4\n")
    assert main(["toy", "train", "--seed", "5", "--config", "c.yaml", "--preset", "paper"]) == 0
    assert toy.settings == Toy(rate=1e-4, batch_size=9, seed=5, net=Net(hidden_size=64), steps=7, epochs=None)


def test_a_tilde_in_a_config_is_the_home_folder(toy, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    Path("c.yaml").write_text("data: ~/pets\nrun: ~/run\ninit: ~draft.safetensors\n")
    assert main(["toy", "train", "--config", "c.yaml"]) == 0
    assert (toy.settings.data, toy.settings.run) == ("/home/ada/pets", Path("/home/ada/run"))
    assert toy.settings.init == Path("~draft.safetensors")


def test_run_recipe_takes_json_values(toy):
    assert run_recipe("toy train", {"preset": "paper", "epochs": 2, "net.hidden_size": 2, "periods": [3]}) == "a run"
    assert toy.settings == Toy(rate=0.5, epochs=2, net=Net(hidden_size=2), periods=(3,))
    with pytest.raises(treadle.UsageError, match="did you mean rate"):
        run_recipe("toy train", {"rat": 1})
    with pytest.raises(treadle.UsageError, match="not a training command"):
        run_recipe("toy look", {})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("clasify", "did you mean classify?"),
        ("toy train --batch_size 3", "did you mean --batch-size?"),
        ("toy train --batch-size many", "--batch-size must be a whole number, not 'many'"),
        ("toy train --batch-size null", "--batch-size must be a whole number"),
        ("toy train --batch-size 0", "--batch-size must be at least 1"),
        ("toy train --kind c", "--kind must be a or b"),
        ("toy train --rate", "--rate: expected one argument"),
        ("toy train --save often", "--save must be a number of steps"),
        ("toy train --preset mine", "paper"),
        ("toy train --lr 0.1", "did you mean --rate?"),
        ("toy train --wd 0.1", "see treadle toy train --help"),
        ("toy train --epochs 1:30", "--epochs must be a whole number"),
        ("toy train --config " + "long" * 100, "name too long"),
        ("toy train --config absent.yaml", "absent.yaml: No such file"),
        ("resume", "name the run first"),
    ],
)
def test_a_mistake_gives_one_message(toy, capsys, arguments, words):
    assert words in refusal(capsys, *arguments.split())
    assert toy.settings is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nrat: 0.1\n", "c.yaml, line 2: there is no setting 'rat'; did you mean rate?"),
        ("net:\n  rate: 0.1\n", "line 2: there is no setting 'net.rate'; did you mean rate?"),
        ("hidden_size: 3\n", "did you mean net.hidden_size?"),
        ("rate: 1\nseed: 1\nrate: 2\n", "line 3: 'rate' is given twice, first on line 1"),
        ("batch-size: 1\nbatch_size: 2\n", "given twice"),
        ("net.hidden_size: 1\nnet:\n  hidden_size: 2\n", "given twice"),
        ("rate: fast\n", "line 1: rate must be a number, not 'fast'"),
        ("rate:\n", "line 1: rate must be a number"),
        ("rate:\n  value: 1\n", "line 2: expected a value"),
        ("- rate\n", "name: value"),
        ("rate: [1\n", "not valid YAML"),
        ("rate: !!python/object/apply:os.getpid []\n", "tags are not read"),
        ("seed: &a 1\nepochs: *a\n", "aliases"),
        pytest.param("rate: " + "[" * 30_000, "nested more than 8 deep", id="deep"),
        pytest.param("# padding\n" * 10_000, "larger than a config file may be", id="large"),
        ("rate: \0", "not UTF-8"),
        ("# caf\udce9\n", "not UTF-8"),
        pytest.param(f"periods: [{', '.join(BOMB)}]", "aliases", id="bomb"),
        pytest.param(f'periods: "[{", ".join(BOMB)}]"', "periods must be a list", id="quoted bomb"),
    ],
)
def test_a_bad_config_is_refused_by_place_before_any_work(toy, capsys, text, words):
    Path("c.yaml").write_text(text, errors="surrogateescape")
    assert words in refusal(capsys, "toy", "train", "--config", "c.yaml")
    assert toy.settings is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_configs_as_people_save_them(toy, encoding):
    text = (
        "---\r\n# mine\r\n\r\nrate: 1E-4  # small\r\nquiet: True\r\nprimer: 012\r\nbest: max:a\r\nperiods: [5, 6]\r\n"
    )
    Path("c.yaml").write_bytes(text.encode(encoding))
    assert main(["toy", "train", "--config", "c.yaml"]) == 0
    assert toy.settings == Toy(rate=1e-4, quiet=True, primer="012", best=["max:a"], periods=(5, 6))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_programs_write_it(toy, encoding):
    text = json.dumps({"primer": "é\t😀", "net": {"hidden_size": 3}, "rate": 1e-5}, indent="\t")
    Path("c.JSON").write_text(text, encoding, newline="\r\n")
    assert main(["toy", "train", "--config", "c.JSON"]) == 0
    assert toy.settings == Toy(primer="é\t😀", net=Net(hidden_size=3), rate=1e-5)


@given(
    st.builds(
        Toy,
        rate=st.floats(allow_nan=False, allow_infinity=False),
        primer=st.none() | st.text(st.characters(max_codepoint=0xFFF)).filter(lambda text: text not in ("null", "--")),
        periods=st.lists(st.integers(), max_size=3).map(tuple),
        net=st.builds(Net, hidden_size=st.integers()),
        compile=st.sampled_from([True, False, "auto"]),
        log=st.sampled_from([None, 3, "2epochs"]),
        allow=st.lists(st.sampled_from(["schedule", "config.rate"])),
    )
)
def test_saved_settings_come_back_the_same(settings):
    Path("c.json").write_text(json.dumps(settings.values()))
    for arguments in (as_flags(settings.values()), ["--config", "c.json"]):
        assert build(Toy, *read_flags("toy", "", Toy, arguments)) == settings


def test_keywords_keep_the_recipes_own_settings_as_config():
    Path("text").touch()
    keywords = Toy(data="text", allow=["schedule"]).keywords("toy train")
    assert keywords["config"] == {
        "data": str(Path.cwd() / "text"),
        **{"rate": 0.1, "kind": "a", "primer": None, "periods": [1, 2], "net": {"hidden_size": 8}},
    }
    assert keywords["allow"] == ["schedule"] and "allow" not in keywords["notes"]["settings"]


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (treadle.Diverged("the loss is nan at step 3"), 1, "nan at step 3"),
        (treadle.UsageError("cannot read \x1b[2Ja.png"), 2, "cannot read \\x1b[2Ja.png"),
    ],
)
def test_expected_errors_end_without_a_traceback(toy, capsys, error, status, words):
    toy.error = error
    assert main(["toy", "train"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_bug_keeps_its_traceback(toy):
    toy.error = ZeroDivisionError()
    with pytest.raises(ZeroDivisionError):
        main(["toy", "train"])


def test_help_comes_from_docstrings(toy, capsys):
    assert main(["toy", "train", "--help"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "--net.hidden-size X Units, 100% of them. (default: 8)" in text
    assert "--epochs X How many epochs to train. (default: 3)" in text


@pytest.mark.parametrize(("command", "words"), [([], "cells search"), (["classify"], "--smoothing")])
def test_help_loads_no_torch(command, words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "treadle", *command, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and words in done.stdout
    assert "treadle.cli" in done.stderr and "torch" not in done.stderr
