"""Other libraries' Swin Transformers, each giving four normalised NCHW maps as ours does."""

import tempfile
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from mmengine.registry import MODELS
from torch import Tensor, nn

from swin_mm import SwinBackbone
from swin_mm.backbone.patches import to_feature_map
from swin_mm.weights.loading import load_pretrained
from swin_mm.weights.sizes import SIZES

NAMES = ("mmdet", "torchvision", "timm", "transformers")


class Peer(nn.Module):
    def __init__(self, name: str, arch: str, window: int) -> None:
        super().__init__()
        self.name, self.arch, self.window = name, arch, window
        width, depths, heads = SIZES[arch]
        shape = {"depths": list(depths), "num_heads": list(heads)}
        if name == "mmdet":
            self.swin = MODELS.build(
                {
                    "type": "mmdet.SwinTransformer",
                    "embed_dims": width,
                    "window_size": window,
                    **shape,
                }
            )
        elif name == "torchvision":
            self.swin = torchvision.models.SwinTransformer(
                [4, 4], width, window_size=[window] * 2, **shape
            )
        elif name == "timm":
            any_size = {"strict_img_size": False, "always_partition": True}
            self.swin = timm.models.SwinTransformer(
                embed_dim=width, window_size=window, **shape, **any_size
            )
        else:
            outputs = [f"stage{number}" for number in range(1, 5)]
            self.swin = transformers.SwinBackbone(
                transformers.SwinConfig(
                    embed_dim=width, window_size=window, out_features=outputs, **shape
                )
            )
        self.norms = nn.ModuleList(nn.LayerNorm(width << stage) for stage in range(4))
        for parameter in self.swin.parameters():  # zero biases would hide a wrong result
            parameter.data += 0.02 * torch.randn_like(parameter)
        self.eval()

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.name == "mmdet":
            return self.swin(images)
        if self.name == "transformers":
            return list(self.swin(images).feature_maps)
        # The classifiers neither pad the image nor normalise their stages' outputs.
        x = F.pad(images, (0, -images.shape[3] % 4, 0, -images.shape[2] % 4))
        if self.name == "timm":
            x, stages = self.swin.patch_embed(x), self.swin.layers
        else:
            stages = [self.swin.features[start : start + 2] for start in range(0, 8, 2)]
        maps = []
        for stage, norm in zip(stages, self.norms, strict=True):
            x = stage(x)
            maps.append(to_feature_map(x, norm))
        return maps

    def as_ours(self, backend: str) -> SwinBackbone:
        """Our backbone with this peer's weights."""
        ours = SwinBackbone(arch=self.arch, window_size=self.window, backend=backend)
        with tempfile.TemporaryDirectory() as folder:
            torch.save(self.swin.state_dict(), path := Path(folder, "peer.pth"))
            load_pretrained(ours, str(path), final_norm=False)
        return ours.eval().to(self.norms[0].weight.device)

    def comparable(self, images: Tensor) -> Tensor:
        """`images`, unless this peer pads or shifts them in another way than the authors do."""
        if self.name == "timm":  # it shifts before it pads
            return F.interpolate(images, (32 * self.window,) * 2)
        # torchvision drops the shift on a map that fits one window.
        if self.name == "torchvision" and min(images.shape[2:]) <= 32 * self.window:
            return F.interpolate(images, (32 * self.window + 4,) * 2)
        return images


@torch.no_grad()
def check_agreement(ours: nn.Module, peer: nn.Module, images: Tensor) -> None:
    for found, expected in zip(ours(images), peer(images), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
