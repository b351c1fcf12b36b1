"""The same rows as each kind of data. Every batch holds its rows' numbers, so that their order can be seen."""

import torch
from differential.models import CLASSES, LENGTH, VOCABULARY, WIDTH
from torch.utils.data import DataLoader, TensorDataset

FIELDS = ("features", "tokens", "labels", "numbers")
IGNORED = -100
VALID_ROWS = 7


def table(program, training):
    rows = program.rows if training else VALID_ROWS
    generator = torch.Generator().manual_seed(2 * program.seed + training)
    features = torch.randn(rows, LENGTH, WIDTH, generator=generator)
    tokens, labels = (torch.randint(most, (rows, LENGTH), generator=generator) for most in (VOCABULARY, CLASSES))
    if program.loss in ("ignored", "smoothed", "nll", "Mean", "masked_plus_penalty"):
        labels[torch.arange(LENGTH) >= torch.randint(1, LENGTH, (rows, 1), generator=generator)] = IGNORED
    if program.empty_row and training:
        labels[2] = IGNORED
    return features, tokens, labels, torch.arange(rows)


def fields_of(batch):
    return tuple(batch[name] for name in FIELDS) if isinstance(batch, dict) else tuple(batch)


def collate(samples):
    return {name: torch.stack(column) for name, column in zip(FIELDS, zip(*samples, strict=True), strict=True)}


class Stream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def build_data(program, training):
    columns, size = table(program, training), program.batch_size
    match program.data:
        case "tuple":
            return columns
        case "dict":
            return dict(zip(FIELDS, columns, strict=True))
        case "arrays":
            return tuple(column.numpy() for column in columns)
        case "dataset" | "collate":
            return TensorDataset(*columns)
        case "loader":
            shuffle, drop_last = training and program.shuffle, training and program.drop_last
            return DataLoader(TensorDataset(*columns), size, shuffle, drop_last=drop_last)
    batches = list(zip(*(column.split(size) for column in columns), strict=True))
    return {"list": list, "stream": Stream, "stateful_stream": StatefulStream}[program.data](batches)
