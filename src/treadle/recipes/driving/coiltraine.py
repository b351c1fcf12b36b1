"""COiLTRAiNE's YAML configs as settings. Values arrive as text, and none is evaluated."""

import difflib
import re
import reprlib
import sys
from pathlib import Path
from typing import Any

from treadle import UsageError
from treadle.recipes.driving.episodes import STOPS
from treadle.recipes.settings import Option

MOST_STEPS = 100_000
SAME = {  # a key, its setting, and COiLTRAiNE's default
    "NUMBER_OF_HOURS": ("hours", 1),
    "BATCH_SIZE": ("batch_size", 120),
    "NUMBER_ITERATIONS": ("steps", 20_000),
    "SAVE_SCHEDULE": ("save_at", "range(0, 2000, 200)"),
    "TEST_SCHEDULE": ("validate_at", "range(0, 2000, 200)"),
    "MAGICAL_SEED": ("seed", 42),
    "NUMBER_OF_LOADING_WORKERS": ("workers", 12),
    "SPEED_FACTOR": ("speed_factor", 12),
    "AUGMENT_LATERAL_STEERINGS": ("side_steering", 6),
    "AUGMENTATION": ("augmentation", None),
    "FINISH_ON_VALIDATION_STALE": ("valid", None),
    "LOSS_FUNCTION": ("loss", "L2"),
    "BRANCH_LOSS_WEIGHT": ("branch_weights", [0.95, 0.95, 0.95, 0.95, 0.05]),
    "LEARNING_RATE": ("rate", 2e-4),
    "LEARNING_RATE_THRESHOLD": ("decay_after", 1000),
    "LEARNING_RATE_DECAY_LEVEL": ("decay", 0.5),
    "REP_LOSS_WEIGHT": ("mimic_weight", 1),
    "PRELOAD_MODEL_CHECKPOINT": ("init_checkpoint", None),
    "IMAGE_CUT": ("cut", [115, 510]),
    "USE_ORACLE": ("oracle", False),
}
FIXED = {
    "MODEL_TYPE": "coil-icra",
    "TARGETS": ["steer", "throttle", "brake"],
    "INPUTS": ["speed_module"],
    **dict.fromkeys(("NUMBER_FRAMES_FUSION", "NUMBER_IMAGES_SEQUENCE", "SEQUENCE_STRIDE"), "1"),
}
INERT = re.compile(
    r"BALANCE_DATA|\w+_DIVISION|DATA_USED|USE_NOISE_DATA|MEASUREMENTS|LEARNING_RATE_DECAY_INTERVAL"
    r"|AVOID_STOPPING|USE_FULL_ORACLE|PEDESTRIAN_PERCENTAGE|WEATHERS|USED_LAYERS_ATT|PROCESS_NAME"
    r"|LOG_(SCALAR|IMAGE)_WRITING_FREQUENCY|EXPERIMENT_(BATCH_|GENERATED_)?NAME"
)
EMBEDDINGS = (("PERCEPTION", "PERCEPTION", 0.333), ("SPEED", "SPEED", 0.333), ("INTENTION", "INTENTIONS", 0.334))
MODULES = {"measurements": "speed_fc", "intentions": "intention_fc", "join": "join", "join2": "join2"}
MODULES |= {"speed_branch": "speed_head", "branches": "branches"}
SPLITS = {
    "brake": "brake",
    "speed_module": "speed",
    "speed_module_throttle": "speed-throttle",
    "pedestrian_vehicle_traffic_lights": "hazards",
    "pedestrian_vehicle_traffic_lights_move": "hazards-moving",
    "left_central_right": "camera",
    "lateral_noise_longitudinal_noise": "noise",
}


class Section:
    """A mapping that remembers which keys were asked for, so that the others can be refused."""

    def __init__(self, tree: Any, place: str, options: dict[str, Option]) -> None:
        if not isinstance(tree, dict):
            raise UsageError(f"{place} must be a section of `name: value` lines, not {reprlib.repr(tree)}")
        self.tree, self.place, self.options = tree, place, options
        self._asked: set[str] = set()
        self._parts: list[Section] = []

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        value = self.tree.get(key, default)
        if not isinstance(value, str):
            return value
        if match := re.fullmatch(r"range\((\d{1,12}(?:,\d{1,12}(?:,[1-9]\d{0,11})?)?),?\)", value.replace(" ", "")):
            steps = range(*map(int, match[1].split(",")))
            if len(steps) > MOST_STEPS:
                raise UsageError(f"{self.place}: {key} lists more than {MOST_STEPS:,} steps")
            return list(steps)
        if re.fullmatch(r"\([\w.,'\" -]*\)", value) and "," in value:
            return re.findall(r"[\w.-]+", value)
        return None if value == "None" else value

    def typed(self, key: str, setting: str, default: Any = None) -> Any:
        """The key's value, read as this setting's type."""
        return self.options[setting].convert(self.get(key, default), f"{self.place}: {key}")

    def switch(self, key: str, default: bool = False) -> bool:
        return bool(self.typed(key, "stale", default))

    def part(self, key: str, default: Any = None) -> "Section":
        value = self.get(key)
        if value is None and default is None:
            raise UsageError(f"{self.place}: the section {key} is missing")
        self._parts.append(Section(default if value is None else value, f"{self.place}: {key}", self.options))
        return self._parts[-1]

    def only(self, key: str, supported: Any) -> None:
        if (value := self.get(key, supported)) != supported:
            raise UsageError(f"{self.place}: {key} can only be {supported}, not {reprlib.repr(value)}")

    def refuse_others(self) -> None:
        for key in self.tree:
            if key not in self._asked:
                raise UsageError(f"{self.place}: there is no key {key!r}{_nearest(key, self._asked)}")
        for part in self._parts:
            part.refuse_others()


def _nearest(key: str, known: set[str]) -> str:
    names = {name.lower(): name for name in known}
    return "".join(f"; did you mean {names[near]}?" for near in difflib.get_close_matches(key.lower(), names, n=1))


def translate(tree: dict[str, Any], path: Path, options: dict[str, Option]) -> dict[str, Any]:
    """Typed values for the `options` of the training settings."""
    inert = [key for key in tree if INERT.fullmatch(key)]
    top = Section({key: value for key, value in tree.items() if key not in inert}, str(path), options)
    for key, supported in FIXED.items():
        top.only(key, supported)
    values = {setting: top.typed(key, setting, default) for key, (setting, default) in SAME.items()}
    values |= {"stale": bool(values["valid"]), "keep": "all"}
    values["init"] = _run(top, "PRELOAD_MODEL_BATCH", "PRELOAD_MODEL_ALIAS")
    values |= _data(top) | _split(top) | _network(top) | _losses(top)
    if not values["teacher"]:
        values["mimic_weight"] = 0.0
    if (file := path.absolute()).parent.parent.name == "configs":
        values["run"] = Path("runs", file.parent.name, file.stem)
    top.refuse_others()
    if inert:
        print(f"Note: these keys of {path} have no effect: {', '.join(inert)}.", file=sys.stderr)
    return values


def _run(top: Section, batch: str, alias: str) -> Path | None:
    names = [top.typed(key, "data") for key in (batch, alias)]
    if any(names) and not all(names):
        raise UsageError(f"{top.place}: {batch} and {alias} go together")
    return Path("runs", *names) if all(names) else None


def _data(top: Section) -> dict[str, Any]:
    one = top.typed("TRAIN_DATASET_NAME", "data") or "1HoursW1-3-6-8"  # the original's default, not the sample
    names = (top.get("TRAIN_DATASET_NAMES") and top.typed("TRAIN_DATASET_NAMES", "more_data")) or [one]
    if isinstance(pairs := top.get("REMOVE"), list):
        top.tree["REMOVE"] = _paired(pairs, f"{top.place}: REMOVE")
    remove = top.part("REMOVE", {})
    removed = remove.typed("angles", "thresholds", []) + remove.typed("angle", "thresholds", [])
    if unknown := set(removed) - {-30, 0, 30}:
        raise UsageError(f"{remove.place}: the cameras are at -30, 0 and 30, not at {min(unknown)}")
    if not (angles := [angle for angle in (-30, 0, 30) if angle not in removed]):
        raise UsageError(f"{remove.place} leaves no camera")
    return {"data": names[0], "more_data": names[1:], "angles": angles}


def _paired(pairs: list[Any], place: str) -> dict[str, Any]:
    if not all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs):
        raise UsageError(f"{place} must be a section, or a list of [name, value] pairs")
    return dict(pairs)


def _split(top: Section) -> dict[str, Any]:
    if not (given := top.get("SPLIT")):
        return {"split": None, "thresholds": [], "shares": []}
    place = f"{top.place}: SPLIT"
    split = Section(_paired(given, place) if isinstance(given, list) else given, place, top.options)
    keys = [key for key in split.tree if key != "weights"]
    words = sorted("_".join(keys).split("_"))
    name = next((name for joined, name in SPLITS.items() if sorted(joined.split("_")) == words), None)
    if name is None:
        raise UsageError(f"{place}: {' + '.join(keys)} is no grouping; the keys must spell one of {', '.join(SPLITS)}")
    bounds = [key for key in ("brake", "speed_module", "throttle") if key in keys]
    return {
        "split": name,
        "thresholds": [bound for key in bounds for bound in split.typed(key, "thresholds")],
        "shares": [] if split.get("weights") == "inverse" else split.typed("weights", "shares"),
    }


def _losses(top: Section) -> dict[str, Any]:
    controls = top.part("VARIABLE_WEIGHT", {})
    teacher = _run(top, "EXPERT_EXP_FOLDER", "EXPERT_EXP")
    taught = top.switch("USE_REPRESENTATION_LOSS")
    if taught and not teacher:
        raise UsageError(f"{top.place}: USE_REPRESENTATION_LOSS needs EXPERT_EXP_FOLDER and EXPERT_EXP")
    return {
        "teacher": teacher if taught else None,
        "control_weights": [
            controls.typed(key, "rate", default) for key, default in (("Steer", 0.5), ("Gas", 0.45), ("Brake", 0.05))
        ],
        "embedding_weights": [
            top.switch(f"USE_{use}_REP_LOSS", True) * top.typed(f"{weight}_REP_WEIGHT", "rate", default)
            for use, weight, default in EMBEDDINGS
        ],
    }


def _network(top: Section) -> dict[str, Any]:
    modules = top.part("MODEL_CONFIGURATION")
    values: dict[str, Any] = {}
    for key, setting in MODULES.items():
        if modules.get(key) is not None:
            module = modules.part(key)
            values |= _lists(module.part("fc"), setting)
            if key == "branches":
                module.only("number_of_branches", "4")
    values["trunk"], values["perception_size"] = _trunk(modules.part("perception"), values)
    values["model"] = _model(top, joins_twice="join2.neurons" in values)
    first = top.typed("PERCEPTION_REP_SIZE", "perception_size", 512)
    if top.switch("SEPARATE_PERCEPTION_INTENTION_REPS"):
        values["intention_trunk"], values["intention_size"] = _trunk(modules.part("intention_rep"), values)
    elif values["model"] == "mimic":
        if first >= (size := values["perception_size"]):
            raise UsageError(f"{top.place}: PERCEPTION_REP_SIZE must be below the trunk's {size} features")
        values |= {"intention_trunk": "shared", "perception_size": first, "intention_size": size - first}
    has_resnet = any(values.get(name, "").startswith("resnet") for name in ("trunk", "intention_trunk"))
    return values | {"pretrained": "imagenet" if top.switch("PRE_TRAINED") and has_resnet else None}


def _model(top: Section, joins_twice: bool) -> str:
    sensors = top.part("SENSORS", {})
    masks = "seg" in sensors.tree
    sensors.only(*(("seg", ["6", "88", "200"]) if masks else ("rgb", ["3", "88", "200"])))
    if (top.get("INTENTIONS") or []) != (list(STOPS) if masks else []):
        raise UsageError(f"{top.place}: INTENTIONS must be {list(STOPS)} with a seg sensor, and empty with rgb")
    mimics = joins_twice or top.switch("USE_REPRESENTATION_LOSS") or top.switch("SEPARATE_PERCEPTION_INTENTION_REPS")
    return "squeeze" if masks else "mimic" if mimics else "baseline"


def _trunk(module: Section, values: dict[str, Any]) -> tuple[str, int]:
    """A trunk's name and features. The layers of a small trunk are added to `values`."""
    if "conv" not in module.tree:
        resnet = module.part("res")
        return resnet.typed("name", "trunk"), resnet.typed("num_classes", "perception_size")
    layers = _lists(module.part("conv"), "conv") | _lists(module.part("fc"), "conv_fc")
    if not layers["conv_fc.neurons"]:
        raise UsageError(f"{module.place}: fc needs at least one layer")
    size = layers["conv_fc.neurons"][-1]
    layers["conv_fc.neurons"][-1:] = values.get("conv_fc.neurons", [size])[-1:]  # each trunk ends in its own size
    if any(values.setdefault(name, value) != value for name, value in layers.items()):
        raise UsageError(f"{module.place}: two conv trunks may differ only in their last layer's width")
    return "conv", size


def _lists(section: Section, setting: str) -> dict[str, Any]:
    names = [name for name in section.options if name.startswith(f"{setting}.")]
    return {name: section.typed(name.partition(".")[2], name) for name in names}
