"""What an editor and a type checker know of the keywords."""

import ast
import inspect
from dataclasses import fields
from itertools import pairwise
from pathlib import Path

from mypy import api

import treadle
from treadle.engine import keywords
from treadle.engine.options import Options

CALLS = {
    "treadle.fit(model, loss, data, optimizer=optimizer, epochs=3, precision='bf16')": None,
    "treadle.fit(model, loss, data, optimizer=optimizer, epoch=3)": 'Unexpected keyword argument "epoch"',
    "treadle.fit(model, loss, data, optimizer=optimizer, precision='bf16-mixed')": 'Argument "precision"',
    "treadle.Loop(data, state={}, steps=3, compile='auto')": None,
    "treadle.Loop(data, state={}, epoch=3)": 'Unexpected keyword argument "epoch"',
    "treadle.evaluate(model, loss, data, batch_size=4)": None,
    "treadle.evaluate(model, loss, data, epochs=3)": 'Unexpected keyword argument "epochs"',
    "treadle.predict(model, loss, data, batch_size='4')": 'Argument "batch_size"',
}


def test_every_keyword_is_typed_and_described():
    assert set(keywords.Keywords.__annotations__) == {field.name for field in fields(Options)}
    classes = [node for node in ast.parse(inspect.getsource(keywords)).body if isinstance(node, ast.ClassDef)]
    described = {
        keyword.target.id
        for each in classes
        for keyword, following in pairwise(each.body)
        if isinstance(keyword, ast.AnnAssign) and isinstance(following, ast.Expr)
    }
    assert described == set(keywords.Keywords.__annotations__)


def test_mypy_rejects_wrong_keywords(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(treadle.__file__).parents[2])  # for the cache that linting has filled
    head = ["from typing import Any", "import treadle", "model: Any; loss: Any; data: Any; optimizer: Any"]
    (program := tmp_path / "program.py").write_text("\n".join([*head, *CALLS]))
    said = api.run([str(program)])[0].splitlines()
    for number, (call, fault) in enumerate(CALLS.items(), len(head) + 1):
        errors = [line for line in said if f"program.py:{number}: error" in line]
        assert [fault in line for line in errors] == ([True] if fault else []), (call, said)
