"""The baseline, the squeeze teacher and the mimic. They differ in where the intention embedding comes from."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import treadle
from treadle.recipes.driving.episodes import COMMANDS, CONTROLS, STOPS
from treadle.recipes.driving.pictures import CLASSES
from treadle.recipes.driving.settings import ROWS, Driving
from treadle.recipes.driving.trunks import BLOCKS, ResNet, conv_shapes, dense, small_trunk, with_maps
from treadle.recipes.training import saved


class Outputs(NamedTuple):
    branches: Tensor
    """Each command's controls: [batch, 4, 3]."""
    speed: Tensor
    embeddings: tuple[Tensor, ...]
    """Perception, speed and, but for the baseline, intention."""
    maps: tuple[Tensor, ...] = ()
    """What each convolution of a conv trunk gives, but for the first."""

    def controls(self, branch: Tensor) -> Tensor:
        return self.branches.take_along_dim(branch.view(-1, 1, 1), 1).squeeze(1)

    def flat_maps(self) -> list[Tensor]:
        """The channels that a mimic matches, in HWC."""
        return [each[:, : matched(each.shape[1])].permute(0, 2, 3, 1).flatten(1).float() for each in self.maps]


def matched(channels: int) -> int:
    """A quarter stays free for what no mask shows, such as a light's colour."""
    return channels - channels // 4


def planes(pictures: Tensor) -> Tensor:
    """Floats in NCHW from frames in NHWC, over 255, or from masks, one-hot."""
    if pictures.ndim == 3:
        return F.embedding(pictures.int(), torch.eye(CLASSES, device=pictures.device)).permute(0, 3, 1, 2)
    return (pictures if pictures.is_floating_point() else pictures.float()).permute(0, 3, 1, 2) / 255


class Driver(nn.Module):
    def __init__(self, settings: Driving) -> None:
        super().__init__()
        self.kind = settings.model
        self.shared = self.kind == "mimic" and settings.intention_trunk == "shared"
        p, s = settings.perception_size, settings.speed_fc.neurons[-1]
        i = {"baseline": 0, "squeeze": settings.intention_fc.neurons[-1], "mimic": settings.intention_size}[self.kind]
        self.sizes = [p, s, i]
        self.rows = ROWS if {settings.trunk, settings.intention_trunk} & BLOCKS.keys() else settings.rows
        self.perception = _trunk(settings, settings.trunk, self.rows, p + i * self.shared)
        self.map_shapes = conv_shapes(self.rows, settings.conv)[1:] if settings.trunk == "conv" else []
        self.speed = dense(1, settings.speed_fc)
        self.intention: nn.Module
        if self.kind == "squeeze":
            self.intention = dense(len(STOPS), settings.intention_fc)
        elif self.kind == "mimic" and not self.shared:
            name = settings.trunk if settings.intention_trunk == "same" else settings.intention_trunk
            self.intention = _trunk(settings, name, self.rows, i)
        self.join = dense(p + s + i, settings.join)
        self.join2 = dense(p + i, settings.join2) if i else nn.Identity()
        self.branches = nn.ModuleList(
            dense(settings.join.neurons[-1], settings.branches, len(CONTROLS)) for _ in COMMANDS
        )
        self.speed_head = dense(settings.join2.neurons[-1] if i else p, settings.speed_head, 1)

    def forward(self, batch: dict[str, Tensor]) -> Outputs:
        x = planes(batch["picture"][:, : self.rows])
        perceived, maps = with_maps(self.perception, x)
        seen = [perceived]
        if self.shared:
            seen = list(seen[0].split(self.sizes[::2], 1))
        elif self.kind != "baseline":
            seen.append(self.intention(batch["stops"] if self.kind == "squeeze" else x))
        embeddings = (seen[0], self.speed(batch["speed"].unsqueeze(1)), *seen[1:])
        joined = self.join(torch.cat(embeddings, 1))
        branches = torch.stack([branch(joined) for branch in self.branches], 1)
        speed = self.speed_head(self.join2(torch.cat(seen, 1))).squeeze(1)
        return Outputs(branches.float(), speed.float(), tuple(each.float() for each in embeddings), maps)

    def load_pretrained(self, source: str) -> None:
        if not (trunks := [part for part in self.children() if isinstance(part, ResNet)]):
            raise treadle.UsageError("--pretrained needs --trunk resnet18 or resnet34")
        for trunk in trunks:
            trunk.load_pretrained(source)


def _trunk(settings: Driving, name: str, rows: int, features: int) -> nn.Module:
    inputs = CLASSES if settings.sensor == "mask" else 3
    if name == "conv":
        return small_trunk(inputs, rows, settings.conv, settings.conv_fc, features)
    return ResNet(name, inputs, features)


def settings_of(run: "treadle.Run") -> Driving:
    if (recipe := saved(run)[0]) == "driving all":
        raise treadle.UsageError(f"{run.path} holds several networks: name one, such as {run.path}/stages/mimic")
    if recipe != "driving train":
        raise treadle.UsageError(f"{run.path} was made by treadle {recipe}, not by treadle driving train")
    return Driving.of(run)


def trained(run: "treadle.Run", checkpoint: str | int = "best", raw: bool = False) -> Driver:
    """A run's network in eval mode. A run that had nothing to validate on has no best, and gives its last."""
    with torch.random.fork_rng(devices=[]):
        model = Driver(settings_of(run))
    run.load(model, "last" if checkpoint == "best" and not run.best else checkpoint, raw=raw)
    return model.eval()
