"""A small training program as plain values, and a seeded generator of them."""

import random
from dataclasses import dataclass, fields, replace

from differential.models import LAYERS
from differential.optimizers import OPTIONS, SCHEDULE_FREE, TAKE_SPARSE

PER_SAMPLE_LOSSES = ("cross_entropy", "mse", "elements")
LOSSES = (*PER_SAMPLE_LOSSES, "ignored", "weighted", "smoothed", "nll", "Mean", "masked_plus_penalty")
CUT_BY_TREADLE = ("tuple", "dict", "arrays", "dataset", "collate")
DATA = (*CUT_BY_TREADLE, "loader", "list", "stream", "stateful_stream")
BY_HAND = ("by_hand", "grad_scaler")
STYLES = ("fit", "update", "gradients", *BY_HAND)
TORCH_SCHEDULERS = ("StepLR", "ExponentialLR", "OneCycleLR", "own_scheduler")
SCHEDULES = ("cosine", "linear", "function", *TORCH_SCHEDULERS)
CHANGES = ("freeze", "unfreeze", "new_group", "new_buffer", "fill_buffer", "edit_lr", "skip_layer", "overflow")
CHANGES += ("checkpoint_on", "reentrant_on", "write_on")
OPTIMIZERS = (*OPTIONS, *["SGD", "Adam", "AdamW"] * 4)  # most often those that have fast paths
MAGNIFY_ROUNDING = ("LBFGS", "Rprop")
SEVERAL_A_CALL = {"compile": True, "style": "fit", "data": "tuple", "changes": (), "accumulate": 1, "plain": False}
SEVERAL_A_CALL |= {"micro_batch_size": None, "rows": 30, "steps": 16, "log": 5, "save": 7, "validate": "epoch"}
STOPS = ("kill", "signal", "error", "break", "validation_error")


@dataclass(frozen=True, repr=False)
class Program:
    seed: int = 0
    ranks: int = 1
    compile: bool = False

    layers: tuple = ()
    dtype: str = "float32"
    tensor_in_state: bool = False

    optimizer: str = "SGD"
    options: tuple = ()
    """The optimizer's keywords, as pairs."""
    groups: bool = False
    tensor_lr: bool = False
    second_optimizer: bool = False

    loss: str = "cross_entropy"
    bare_loss: bool = False
    """The loss is returned by itself, and not in a dict."""
    empty_row: bool = False
    """All targets of one row are ignored."""

    data: str = "tuple"
    rows: int = 12
    batch_size: int = 4
    shuffle: bool = False
    drop_last: bool = False

    style: str = "fit"
    steps: int = 6
    accumulate: int = 1
    micro_batch_size: int | None = None
    clip: float | None = None
    average: float | None = None
    schedule: str | None = None
    precision: str = "fp32"
    plain: bool = False
    channels_last: bool | str = "auto"
    log: int = 1
    validate: int | str | None = None

    changes: tuple = ()
    """Pairs of a change and the step after which it is made."""
    changes_first: bool = False
    """They are made before that step's update instead."""
    stops: tuple = ()
    """Pairs of a way to stop and its step."""
    save: int = 1

    def __repr__(self):
        given = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return f"Program({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"

    @property
    def features(self):
        """The names of the fields that are set, and every word in their values."""
        found = set()
        for field in fields(self):
            if (value := getattr(self, field.name)) != field.default:
                found.add(field.name)
            for item in value if isinstance(value, tuple) else [value]:
                found.add(item[0] if isinstance(item, tuple) else item)
        return {each for each in found if isinstance(each, str)}

    @property
    def must_be_refused(self):
        """No count joins a masked mean plus another term."""
        return self.loss == "masked_plus_penalty" and bool(self.accumulate > 1 or self.micro_batch_size)

    @property
    def is_sound(self):
        """Whether torch takes it, and one plain loop says what its result must be."""
        features, options = self.features, dict(self.options)

        def has(*names):
            return not features.isdisjoint(names)

        lone_row = self.rows % self.batch_size == 1
        half = has("bfloat16", "bfloat16_layer", "precision")
        unsound = [
            # Splitting a batch changes what depends on all its rows, or on the number of passes.
            has("ranks", "micro_batch_size") and has("batch_norm", "cumulative_norm", "conv_norm", "dropout"),
            has("micro_batch_size", "compile") and has("counter"),
            has("dropout") and has("compile", "LBFGS"),
            has("ranks") and has("masked_plus_penalty", "kill", "error", "break", "validation_error"),
            self.must_be_refused and (self.micro_batch_size or 0) >= self.batch_size,
            has("empty_row") and (lone_row or not has("ignored", "smoothed", "nll", "Mean")),
            # A hand-written step joins nothing, so Treadle cannot know its loss's count.
            has(*BY_HAND) and has("accumulate", "micro_batch_size", "fp16", "compile"),
            has(*BY_HAND) and has("ranks", "log") and not has(*PER_SAMPLE_LOSSES),
            has("overflow") and (not has("grad_scaler") or has("average")),
            has("grad_scaler") and has("second_optimizer", "complex", "bfloat16", "bfloat16_layer"),
            has("fit") and has("second_optimizer", "break"),
            has("validation_error") and not has("validate"),
            has("shuffle", "drop_last") and has("list", "stream", "stateful_stream"),
            has("precision") and has("dtype"),
            self.channels_last is True and has("view", "write_through_view", "write_on"),
            has("freeze") and has("unfreeze"),
            has("new_group") and has("LBFGS", *SCHEDULE_FREE, *TORCH_SCHEDULERS),
            has("edit_lr") and has("OneCycleLR"),
            has("average") and has(*SCHEDULE_FREE),
            has("maximize") and has("mse"),  # which grows without bound
            has(*MAGNIFY_ROUNDING) and (half or not has("float64")),
            # What torch's optimizers refuse.
            not options.keys() <= OPTIONS[self.optimizer].keys(),
            has("LBFGS") and has("groups", "gradients", "grad_scaler", "complex", "sparse_embedding", "tensor_lr"),
            has("LBFGS") and has("channels_last_weight", "transposed"),
            has("SparseAdam") and (not has("sparse_embedding") or has("new_group", "skip_layer")),
            has("sparse_embedding") and (not has(*TAKE_SPARSE) or has("weight_decay", "fused", "bfloat16")),
            has("complex") and has("Adafactor", "Muon", "fused", *SCHEDULE_FREE),
            has("fused") and has("foreach"),
            has("tensor_lr") and (options.get("foreach") or has(*SCHEDULE_FREE)),
            has("SGD") and has("nesterov") and (has("dampening") or not has("momentum")),
            has("SGD") and has("fused") and has("bfloat16", "bfloat16_layer"),  # its CPU kernel skips elements
            has("SGD") and has("fused") and has("tensor_lr"),  # on a GPU
            has("SGD") and has("fused") and has("momentum") and has("unfreeze", "overflow"),
            any(not 1 <= step < self.steps for _, step in self.changes + self.stops),
        ]
        return not any(unsound)


def generate(seed, without=(), **fixed):
    """A sound program, in which no feature named in `without` appears."""
    draw = random.Random(seed)
    program = Program(seed=seed, **{"steps": draw.randint(5, 8)} | fixed)

    def offer(**values):
        nonlocal program
        candidate = replace(program, **values | fixed)
        if accepted := candidate.is_sound and candidate.features.isdisjoint(without):
            program = candidate
        return accepted

    def add(field, item):
        return offer(**{field: (*getattr(program, field), item)})

    optimizer = OPTIMIZERS[seed % len(OPTIMIZERS)]
    dtype = draw.choices(["float32", "float64", "bfloat16"], [11, 8, 1])[0]
    offer(dtype="float64" if optimizer in MAGNIFY_ROUNDING else dtype)
    sparse = optimizer == "SparseAdam" or (optimizer in TAKE_SPARSE and draw.random() < 0.25)
    offer(optimizer=optimizer, layers=("sparse_embedding",) * sparse)
    offer(style=draw.choice(["fit", "fit", "update", *STYLES]))
    offer(data=draw.choice(DATA), rows=draw.randint(9, 22), batch_size=draw.randint(3, 6))
    offer(loss=draw.choice(LOSSES))
    choices = {
        **dict.fromkeys(("tensor_in_state", "groups", "second_optimizer", "bare_loss", "drop_last"), (0.25, [True])),
        **dict.fromkeys(("shuffle", "changes_first", "empty_row"), (0.5, [True])),
        **dict.fromkeys(("tensor_lr", "plain"), (0.1, [True])),
        "accumulate": (0.35, [2, 3]),
        "micro_batch_size": (0.2, [1, 2, 3]),
        "clip": (0.45, [0.05, 0.3, 10.0]),
        "average": (0.3, [0.5, 0.9]),
        "schedule": (0.5, SCHEDULES),
        "precision": (0.2, ["bf16", "fp16"]),
        "channels_last": (0.3, [True, True, False]),
        "log": (0.4, [2, 3]),
        "validate": (0.7, ["epoch", 2, 3]),
        "save": (0.85, [2, 3, 4]),
    }
    # Of two features that exclude each other the first stays, so they come in any order.
    offers = [(name, draw.choice(values)) for name, (chance, values) in choices.items() if draw.random() < chance]
    offers += [("layers", name) for name in draw.sample(list(LAYERS), draw.randint(1, 3))]
    offers += [("changes", (name, draw.randrange(1, program.steps))) for name in CHANGES if draw.random() < 0.13]
    offers += [("options", item) for item in OPTIONS[program.optimizer].items() if draw.random() < 0.35]
    draw.shuffle(offers)
    for name, value in offers:
        add(name, value) if isinstance(getattr(program, name), tuple) else offer(**{name: value})
    for step in sorted(draw.sample(range(1, program.steps), draw.choice([1, 1, 1, 2]))):
        add("stops", (draw.choice(STOPS), step)) or add("stops", ("signal", step))
    return program


def simpler(program):
    """The sound programs that have one thing less."""
    for field in fields(program):
        value = getattr(program, field.name)
        if isinstance(value, tuple):
            values = [value[:index] + value[index + 1 :] for index in range(len(value))]
        else:
            values = [field.default] * (value != field.default and field.name != "seed")
        yield from (less for each in values if (less := replace(program, **{field.name: each})).is_sound)
