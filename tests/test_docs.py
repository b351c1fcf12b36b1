"""The `python` blocks of each page run in order, in one namespace and an empty folder."""

import inspect
import re
from pathlib import Path

import pytest

import treadle
from treadle import vision

TOP = Path(__file__).parents[1]
MANUAL = sorted((TOP / "docs").rglob("*.md"))
PAGES = [TOP / "README.md", TOP / "bench/README.md", *MANUAL]
LINKING = [*PAGES, TOP / "CHANGELOG.md"]


def path(page):
    return page.relative_to(TOP).as_posix()


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=path)
def test_the_examples_run(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", LINKING, ids=path)
def test_links_lead_somewhere(page):
    targets = re.findall(r'(?:\]\(|<img src=")(?!https?:|#)([^)#"]+)', page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", LINKING, ids=path)
def test_links_lead_to_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
    assert [link for link in links if link[1] not in anchors(page.parent / (link[0] or page.name))] == []


def test_the_readme_lists_every_page():
    assert [page for page in MANUAL if f"({path(page)})" not in PAGES[0].read_text()] == []


def test_the_reference_has_every_public_name_with_its_signature():
    listed = {"treadle": {}, "vision": {}, "hf": {}}
    for line in (TOP / "docs/reference/api.md").read_text().splitlines():
        for name, signature in (
            re.findall(r"`(\w+\.?)(\(.*?\))?`", line.split("|")[1]) if line.startswith("| `") else ()
        ):
            if name.endswith("."):
                names = listed[name[:-1]]
            else:
                names[name] = signature
    assert sorted(listed["treadle"]) == treadle.__all__
    assert sorted(listed["vision"]) == sorted(name for names in vision._EXPORTS.values() for name in names)
    assert sorted(listed["hf"]) == treadle.hf.__all__
    for module, names in ((treadle, listed["treadle"]), (vision, listed["vision"]), (treadle.hf, listed["hf"])):
        for name, signature in names.items():
            if signature:
                real = inspect.signature(getattr(module, name)).parameters.values()
                bare = inspect.Signature([each.replace(annotation=each.empty) for each in real])
                assert name + signature == name + str(bare).replace("Ellipsis", "...")
