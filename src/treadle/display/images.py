"""Images as logged values."""

import hashlib
import re
from pathlib import Path
from typing import Any

from treadle.runs.files import write_bytes


class Image:
    """For `step.log`: a PIL image, or a tensor or array (HW, CHW or HWC) of integers to 255 or floats to 1.

    A batch of them (NCHW or NHWC) is laid out as a grid.
    """

    def __init__(self, picture: Any) -> None:
        from treadle.display.pictures import encode

        self.png = encode(picture)

    def store(self, run: Path | None, name: str, step: int) -> dict[str, str]:
        """Write the file, and return what stands for it in the history."""
        folder = re.sub(r"[^A-Za-z0-9_-]+", "-", name)[:80] + "-" + hashlib.sha256(name.encode()).hexdigest()[:6]
        place = f"outputs/images/{folder}/step-{step:09d}.png"
        if run:
            (run / place).parent.mkdir(parents=True, exist_ok=True)
            write_bytes(run / place, self.png, durable=False)
        return {"image": place}
