"""A loss that cannot stay compiled says which Python value is the reason."""

from functools import partial
from types import SimpleNamespace

import torch

from treadle._torch import dynamo

BETA, SETTINGS = 1.0, {"scale": 1}


def test_the_changing_value_is_named_as_the_program_names_it(monkeypatch):
    model, schedule = torch.nn.Sequential(torch.nn.Identity()), SimpleNamespace(weight=1)
    model[0].temperature = 1

    def loss(model, x):
        return x * BETA * SETTINGS["scale"] * schedule.weight * model[0].temperature

    function = dynamo.Function(lambda loss, batch: loss(batch), lambda graph, inputs: graph)
    place = f" (test_changing_values.py, line {loss.__code__.co_firstlineno + 1})"
    function.trace(given := partial(loss, model), torch.ones(2), unrolls=False)
    assert function.changed_value() == ""
    for name, owner, key in [
        ("BETA", globals(), "BETA"),
        ("SETTINGS['scale']", SETTINGS, "scale"),
        ("schedule.weight", vars(schedule), "weight"),
        ("model[0].temperature", vars(model[0]), "temperature"),
    ]:
        monkeypatch.setitem(owner, key, 2)
        function.trace(given, torch.ones(2), unrolls=False)
        assert function.changed_value() == name + place
