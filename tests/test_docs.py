"""The `python` blocks of each page run in order, in one namespace and an empty folder."""

import inspect
import re
from pathlib import Path

import pytest

import treadle
from treadle import vision
from treadle.engine.keywords import Keywords

TOP = Path(__file__).parents[1]
MANUAL = sorted((TOP / "docs").rglob("*.md"))
PAGES = [TOP / "README.md", TOP / "bench/README.md", *MANUAL]
LINKING = [*PAGES, TOP / "CHANGELOG.md"]
SEARCHED = (
    "gradient accumulation, mixed precision, autocast, LoRA, gradient clipping, early stopping, warmup, EMA, "
    "learning rate scheduler, checkpoint, resume, preemption, DDP, FSDP, multi-GPU, torchrun, torch.compile, "
    "gradient checkpointing, out of memory, DataLoader, reproducibility, callback, hyperparameter sweep, "
    "transfer learning, pruning, ONNX, TensorBoard, SLURM"
)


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


def headings(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return re.findall("^#+ (.*)", prose, re.MULTILINE)


def anchors(page):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings(page)}


@pytest.mark.parametrize("page", LINKING, ids=path)
def test_links_lead_to_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
    assert [link for link in links if link[1] not in anchors(page.parent / (link[0] or page.name))] == []


def test_the_index_lists_every_page():
    index = TOP / "docs/README.md"
    links = {index.parent / target for target in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(MANUAL) - links == {index}


def test_the_usual_words_of_pytorch_users_are_in_headings():
    titles = " ".join(title for page in MANUAL for title in headings(page)).lower()
    assert [term for term in SEARCHED.split(", ") if not re.search(rf"\b{re.escape(term.lower())}", titles)] == []


def test_the_reference_has_every_keyword_of_fit():
    cells = re.findall(r"^\| (`.*?) \|", (TOP / "docs/reference/fit.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(cells))) == sorted(Keywords.__annotations__)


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
