"""The batches that a run trains on, with and without stops."""

from harness import interrupted

import treadle


def trained(make, stops=(), *, show=lambda batch: batch.tolist(), run="run", **keywords):
    """What `show` gives for each step's batch. After each stop the run goes on with data from a new `make()`."""

    def go(hook):
        state = {"seen": []}
        options = {"epochs": 3, "seed": 0, "device": "cpu", "quiet": True} | keywords
        with treadle.Loop(make(), state=state, run=run if stops else False, hooks=hook, **options) as loop:
            for step in loop:
                state["seen"].append(show(step.batch))
        return state["seen"]

    return interrupted(go, stops)
