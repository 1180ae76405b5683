"""Choosing validation images for a dataset that has none."""

import hashlib
import os
from collections.abc import Iterable
from typing import Literal

type Part = Literal["train", "val"]

_SHARE = 0.2
_MOST_IMAGES = 2000
# Fixed, so that runs with different --seed values, and later tests, score the same images.
_SEED = b"0"


def choose_part(names: Iterable[str], part: Part) -> set[str]:
    """About a fifth of `names` for 'val', and the rest for 'train', whatever their order."""
    # Roboflow names the augmented copies of one photo NAME.rf.HASH, and they must stay together.
    originals = {name: name.partition(".rf.")[0] for name in names}
    ranked = sorted(set(originals.values()), key=_rank)
    count = min(max(round(_SHARE * len(ranked)), 1), len(ranked) - 1, _MOST_IMAGES)
    held_out = set(ranked[:count])
    return {
        name for name, original in originals.items() if (original in held_out) == (part == "val")
    }


def _rank(name: str) -> bytes:
    return hashlib.sha256(_SEED + os.fsencode(name)).digest()


def describe_hold_out(count: int, total: int, root: object) -> str:
    return (
        f"{root} has no validation split, so {count} of its {total} images are held out as one. "
        "The choice is seeded, and the same in every run."
    )
