"""The paper's four architectures."""

from typing import NamedTuple


class Size(NamedTuple):
    embed_dims: int
    depths: tuple[int, ...]
    num_heads: tuple[int, ...]


SIZES = {
    "tiny": Size(96, (2, 2, 6, 2), (3, 6, 12, 24)),
    "small": Size(96, (2, 2, 18, 2), (3, 6, 12, 24)),
    "base": Size(128, (2, 2, 18, 2), (4, 8, 16, 32)),
    "large": Size(192, (2, 2, 18, 2), (6, 12, 24, 48)),
}


def arch_of(embed_dims: int, depths: tuple[int, ...]) -> str | None:
    return next((arch for arch, size in SIZES.items() if size[:2] == (embed_dims, depths)), None)
