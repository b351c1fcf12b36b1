"""The models of the speed matrix, each small and large, with a loss and made-up data that it can learn."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

Loss = Callable[[Any, Any], dict[str, Tensor]]


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    data: Callable[[], Any]
    """A tuple of tensors, or with `collate` a list of samples."""
    batch_size: int
    losses: dict[str, Loss]
    """By the name of the submodule that each trains with an AdamW of its own; "" is the whole model."""
    collate: Callable[[list[Any]], Any] | None = None


def mlp(*widths: int) -> nn.Module:
    inputs, *hidden = widths or (32, 64)
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, 10))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.split, self.join = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.split(self.first(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.join(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Transformer(nn.Module):
    def __init__(self, words: int, length: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.words(tokens) + self.places))


class Recurrent(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.gru(self.words(tokens))[0])


class UNet(nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        convolution = partial(nn.Conv2d, kernel_size=3, padding=1)
        self.down = nn.ModuleList(map(convolution, (3, *widths), widths))
        self.up = nn.ModuleList(convolution(widths[i] + widths[i - 1], widths[i - 1]) for i in range(1, len(widths)))
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            x = F.relu(down(F.max_pool2d(x, 2) if skips else x))
            skips.append(x)
        for up, skip in zip(reversed(self.up), skips[-2::-1], strict=True):
            x = F.relu(up(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1)))
        return self.head(x)


class Factors(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(rows, width), nn.Embedding(rows, width)

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


class Gan(nn.Module):
    def __init__(self, noise: int, width: int, features: int) -> None:
        super().__init__()
        self.maker = nn.Sequential(nn.Linear(noise, width), nn.ReLU(), nn.Linear(width, features))
        self.critic = nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, 1))


def bert(width: int, depth: int) -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth, "num_attention_heads": 2}
    config = BertConfig(vocab_size=1000, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    return BertForSequenceClassification(config)


def resnet() -> nn.Module:
    from treadle.vision import ResNet20

    return ResNet20()


def classify(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    x, y = batch
    logits = model(x)
    return {"loss": F.cross_entropy(logits, y), "accuracy": logits.argmax(1) == y}


def next_word(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    x, y = batch
    return {"loss": F.cross_entropy(model(x).flatten(0, 1), y.flatten())}


def regress(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    x, y = batch
    return {"loss": F.mse_loss(model(x), y)}


def critic_loss(model: Gan, batch: Any) -> dict[str, Tensor]:
    noise, real = batch
    with torch.no_grad():
        fake = model.maker(noise)
    return {"loss": (F.softplus(model.critic(fake)) + F.softplus(-model.critic(real))).mean()}


def maker_loss(model: Gan, batch: Any) -> dict[str, Tensor]:
    return {"loss": F.softplus(-model.critic(model.maker(batch[0]))).mean()}


def own_loss(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    return {"loss": model(**batch).loss}


def seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def labelled(rows: int, *shape: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, *shape, generator=seeded())
    return x, x.flatten(1)[:, :10].argmax(1)


def counting(rows: int, length: int, words: int) -> tuple[Tensor, Tensor]:
    x = torch.randint(words, (rows, length), generator=seeded())
    return x, (x + 1) % words


def noisy_pictures(rows: int, side: int) -> tuple[Tensor, Tensor]:
    clean, noise = torch.randn(2, rows, 3, side, side, generator=seeded())
    return clean + noise, clean


def ratings(rows: int, ids: int) -> tuple[Tensor, Tensor]:
    pairs = torch.randint(ids, (rows, 2), generator=seeded())
    return pairs, (pairs.sum(1) % 5).float()


def noise_and_real(rows: int, noise: int, features: int) -> tuple[Tensor, Tensor]:
    """The noise is data, so every contender draws the same."""
    generator = seeded()
    return torch.randn(rows, noise, generator=generator), torch.randn(rows, features, generator=generator) + 1


def sentences(rows: int, longest: int) -> list[Tensor]:
    generator = seeded()
    lengths = (2 + (longest - 1) * torch.rand(rows, generator=generator) ** 3).long()  # most are short, as in real text
    return list(torch.randint(1, 1000, (int(lengths.sum()),), generator=generator).split(lengths.tolist()))


def padded(samples: list[Tensor]) -> dict[str, Tensor]:
    tokens = pad_sequence(samples, batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": (tokens[:, 0] > 200).long()}


ADVERSARIES = {"critic": critic_loss, "maker": maker_loss}
WORKLOADS = {
    "mlp-small": Workload(mlp, partial(labelled, 12_800, 32), 64, {"": classify}),
    "mlp-large": Workload(partial(mlp, 1024, 1024, 1024), partial(labelled, 5120, 1024), 256, {"": classify}),
    "mnist-small": Workload(partial(mlp, 784, 128), partial(labelled, 6400, 784), 64, {"": classify}),
    "transformer-small": Workload(
        partial(Transformer, 64, 16, 32, 2, 1), partial(counting, 800, 16, 64), 8, {"": next_word}
    ),
    "transformer-large": Workload(
        partial(Transformer, 1000, 64, 192, 4, 3), partial(counting, 800, 64, 1000), 8, {"": next_word}
    ),
    "unet-small": Workload(partial(UNet, 4, 8), partial(noisy_pictures, 400, 16), 4, {"": regress}),
    "unet-large": Workload(partial(UNet, 16, 32, 64), partial(noisy_pictures, 160, 64), 8, {"": regress}),
    "embedding-small": Workload(partial(Factors, 1000, 16), partial(ratings, 25_600, 1000), 128, {"": regress}),
    "embedding-large": Workload(partial(Factors, 100_000, 64), partial(ratings, 102_400, 100_000), 1024, {"": regress}),
    "gru-small": Workload(partial(Recurrent, 64, 32), partial(counting, 1600, 8, 64), 16, {"": next_word}),
    "gru-large": Workload(partial(Recurrent, 256, 256), partial(counting, 1600, 32, 256), 32, {"": next_word}),
    "gan-small": Workload(partial(Gan, 8, 64, 16), partial(noise_and_real, 6400, 8, 16), 64, ADVERSARIES),
    "gan-large": Workload(partial(Gan, 128, 1024, 784), partial(noise_and_real, 5120, 128, 784), 256, ADVERSARIES),
    "bert-small": Workload(partial(bert, 32, 1), partial(sentences, 80, 32), 4, {"": own_loss}, padded),
    "bert-large": Workload(partial(bert, 256, 3), partial(sentences, 40, 64), 8, {"": own_loss}, padded),
    "resnet-large": Workload(resnet, partial(labelled, 640, 3, 32, 32), 64, {"": classify}),
}
