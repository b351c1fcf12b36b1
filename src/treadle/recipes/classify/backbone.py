"""A pretrained network from Hugging Face or a folder, under a new linear head."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from treadle.errors import UsageError, needs_extra

with needs_extra("hf"):
    import transformers

# These can name code to fetch and run, or only describe the old head.
NOT_KEPT = ("_", "attn_implementation", "experts_implementation", "auto_map", "quantization", "id2label", "label")


@dataclass(frozen=True)
class Inputs:
    """What a backbone was trained on."""

    shape: tuple[int, int, int]
    mean: list[float]
    std: list[float]


class Backbone(nn.Module):
    """It stays in eval mode: small batches would spoil BatchNorm's statistics, and dropout the fitted head."""

    def __init__(self, body: Any, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        self.body = body.eval()
        takes = inspect.signature(body.forward).parameters
        self.keywords = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        with torch.no_grad():
            self.head = nn.Linear(self.features(torch.zeros(1, *shape)).shape[1], classes)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.body.eval()
        return self

    def features(self, x: Tensor) -> Tensor:
        # Not the pooler's output: most checkpoints of transformers hold no weights for it.
        hidden = self.body(pixel_values=x, return_dict=True, **self.keywords).last_hidden_state.float()
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        # Beside the class token, the patches' extremes keep a small object that their mean would drown.
        return torch.cat([hidden[:, 0], hidden[:, 1:].amax(1), hidden[:, 1:].amin(1)], 1)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        with torch.autocast(x.device.type, enabled=False):  # the bias cancels the features' large mean
            return self.head(features)

    def architecture(self) -> dict[str, Any]:
        """JSON values, from which `rebuild` needs neither the hub nor the folder."""
        return _kept(json.loads(self.body.config.to_json_string(use_diff=False)))


def load(name: str, shape: tuple[int, int, int], classes: int) -> Backbone:
    with _explained(name):
        body, report = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        prefix = "vision_model." if hasattr(body, "text_model") else ""  # CLIP and its like have two towers
        body = body.get_submodule(prefix[:-1])
        needed = {prefix + key for key, _ in body.named_parameters() if not key.startswith("pooler.")}
        if missing := sorted(needed & set(report["missing_keys"])):
            raise ValueError(f"its weights lack {missing[0]}")
        if hasattr(body.config, "mask_ratio"):  # a masked autoencoder would see a random quarter of each image
            body.config.mask_ratio = 0.0
        return Backbone(body, shape, classes)


def rebuild(architecture: dict[str, Any], shape: tuple[int, int, int], classes: int) -> Backbone:
    with _explained("the run's backbone"):
        config = transformers.AutoConfig.for_model(**_kept(architecture))
        body = transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        return Backbone(body, shape, classes)


def inputs_of(name: str, side: int | None) -> Inputs:
    """From the JSON files, since Transformers' image processors need torchvision."""
    with _explained(name):
        if not Path(name).is_dir() and (name.startswith(".") or Path(name).is_absolute() or Path(name).exists()):
            raise ValueError("it is not a folder")
        if not (config := _json(name, "config.json")):
            raise ValueError("it has no config.json; if it holds your images, give it as --data")
        if timm := config.get("pretrained_cfg"):
            size, mean, std = timm["input_size"][1:], timm["mean"], timm["std"]
        else:
            size, mean, std = _preprocessing(name)
        channels = config.get("num_channels", 3)
        if channels not in (1, 3):
            raise ValueError(f"it takes images of {channels} channels")
        height, width = (side, side) if side else size
        mean, std = (torch.tensor(values, dtype=torch.float32).expand(channels).tolist() for values in (mean, std))
        return Inputs((channels, height, width), mean, std)


def _preprocessing(name: str) -> tuple[list[int], Any, Any]:
    found = _json(name, "preprocessor_config.json") or (_json(name, "processor_config.json") or {}).get(
        "image_processor"
    )
    if not found:
        raise ValueError("it has no preprocessor_config.json, which gives an image model's size, mean and std")
    size = (found.get("do_center_crop", True) and found.get("crop_size")) or found["size"]
    size = {"shortest_edge": size} if isinstance(size, int) else size
    sides = [size.get(axis) or size["shortest_edge"] for axis in ("height", "width")]
    mean, std = (found["image_mean"], found["image_std"]) if found.get("do_normalize", True) else (0, 1)
    scale = 255 * found.get("rescale_factor", 1 / 255) if found.get("do_rescale", True) else 255
    return sides, (torch.tensor(mean) / scale).tolist(), (torch.tensor(std) / scale).tolist()


def _json(name: str, file: str) -> dict[str, Any] | None:
    try:
        path = transformers.utils.cached_file(name, file)
        return json.loads(Path(path).read_bytes()) if path else None
    except OSError:
        if file == "config.json":  # this error says what is wrong with the name
            raise
        return None


def _kept(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not key.startswith(NOT_KEPT)}
    return {key: _kept(value) if isinstance(value, dict) else value for key, value in kept.items()}


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """One line for any failure, and no report on the old head's unused weights."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # each architecture, and the hub's client, fails in its own way
        cause = f"it lacks the setting {error}" if type(error) is KeyError else " ".join(str(error).split())
        raise UsageError(f"cannot use {name} as an image backbone: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
