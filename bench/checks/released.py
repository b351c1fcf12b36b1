"""Whether the programs of an earlier commit still run on the working tree.

    python -m bench.checks.released 6ac12c3 [pytest's flags, such as -n 2 or -k docs]

That commit's own tests run its Python blocks and its examples. The commands in its shell blocks are only parsed.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from unittest import mock

TOP = Path(__file__).resolve().parents[2]
TESTS = ("tests/test_docs.py::test_the_examples_run", "tests/test_examples.py")


def unpack(commit: str, folder: Path) -> None:
    """All but its source."""
    archive = subprocess.run(["git", "archive", commit, ":!src"], cwd=TOP, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)


def commands(page: Path) -> Iterator[list[str]]:
    for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        for line in block.replace("\\\n", " ").splitlines():
            if "treadle" in (words := shlex.split(line.removesuffix("&"), comments=True)):
                yield words[words.index("treadle") + 1 :]


def parses(arguments: list[str]) -> bool:
    """The runs and config files that a page names do not exist, so a run counts as classify's and a file as empty."""
    from treadle.cli import main

    if arguments[0] == "resume":
        arguments = ["classify", "--run", *arguments[1:]]
    with (
        mock.patch("treadle.cli.commands._execute") as execute,
        mock.patch("treadle.cli.config.read_config", return_value={}),
    ):
        return main(arguments) == 0 and execute.called


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    options, flags = parser.parse_known_args()
    sys.path.insert(0, str(TOP / "src"))
    with tempfile.TemporaryDirectory() as name, chdir(name):
        unpack(options.commit, folder := Path(name))
        found = [arguments for page in sorted(folder.rglob("*.md")) for arguments in commands(page)]
        refused = [arguments for arguments in found if not parses(arguments)]
        for arguments in refused:
            print("Refused: treadle", shlex.join(arguments))
        print(f"{len(found) - len(refused)} of {len(found)} commands parse.", flush=True)
        pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--show-capture=no", *TESTS, *flags]
        failed = subprocess.run(pytest, env=os.environ | {"PYTHONPATH": str(TOP / "src")}).returncode
    return 1 if failed or refused else 0


if __name__ == "__main__":
    sys.exit(main())
