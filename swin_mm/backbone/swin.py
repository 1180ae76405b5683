"""The whole backbone."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, Self

import torch
import torch.nn.functional as F
from mmcv.cnn import build_norm_layer
from mmengine.logging import MMLogger
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swin_mm.backbone import arguments
from swin_mm.backbone.block import BlockOptions, SwinBlock, WindowAttention
from swin_mm.backbone.patches import PatchEmbedding, PatchMerging, to_feature_map
from swin_mm.backbone.tuned import (
    TritonBlock,
    TritonEmbedding,
    TritonMerging,
    TunedBlock,
    TunedEmbedding,
    TunedMerging,
    to_feature_map_tuned,
)
from swin_mm.errors import UserError
from swin_mm.weights.loading import load_pretrained

_LAYERS: dict[str, Any] = {
    "auto": (TunedEmbedding, TunedBlock, TunedMerging, to_feature_map_tuned),
    "triton": (
        TritonEmbedding,
        TritonBlock,
        TritonMerging,
        partial(to_feature_map_tuned, requires_kernels=True),
    ),
    "torch": (PatchEmbedding, SwinBlock, PatchMerging, to_feature_map),
}


class Stage(nn.Module):
    """The blocks at one resolution, and the merge that leads to the next."""

    def __init__(
        self, blocks: list[nn.Module], downsample: nn.Module | None, with_cp: bool
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.downsample = downsample
        self.with_cp = with_cp

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            if self.with_cp and torch.is_grad_enabled():
                # The reentrant kind loses gradients after a frozen stage, and breaks DDP.
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        return x


@MODELS.register_module()
class SwinBackbone(BaseModule):
    """Images [B, channels, H, W] of any size → contiguous NCHW maps at strides 4, 8, 16 and 32.

    The arguments, `state_dict`, values and gradients are those of mmdet's `SwinTransformer`.
    In addition, `arch` ('tiny', 'small', 'base' or 'large') gives the defaults of `embed_dims`,
    `depths` and `num_heads`, and `backend` is 'auto' (the fastest proven path), 'torch' (the plain
    one) or 'triton' (fused GPU kernels). Turning off `shifted_windows`, `relative_position_bias` or
    `qk_term` gives the paper's ablations.
    `convert_weights` has no effect, since a file's layout is recognised from its contents.
    """

    def __init__(
        self,
        pretrain_img_size: int | Sequence[int] = 224,
        in_channels: int = 3,
        embed_dims: int | None = None,
        patch_size: int = 4,
        window_size: int = 7,
        mlp_ratio: float = 4,
        depths: Sequence[int] | None = None,
        num_heads: Sequence[int] | None = None,
        strides: Sequence[int] = (4, 2, 2, 2),
        out_indices: Sequence[int] = (0, 1, 2, 3),
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        patch_norm: bool = True,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.1,
        use_abs_pos_embed: bool = False,
        act_cfg: dict[str, Any] | None = None,
        norm_cfg: dict[str, Any] | None = None,
        with_cp: bool = False,
        pretrained: str | None = None,
        convert_weights: bool = False,
        frozen_stages: int = -1,
        init_cfg: dict[str, Any] | None = None,
        *,
        arch: str | None = None,
        backend: str = "auto",
        shifted_windows: bool = True,
        relative_position_bias: bool = True,
        qk_term: bool = True,
        **unknown: Any,
    ) -> None:
        norm_cfg = dict(norm_cfg or {"type": "LN"})
        arguments.refuse_unknown(unknown)
        arguments.check_backend(backend)
        arguments.check_norm(norm_cfg)
        size = arguments.resolve_size(arch, embed_dims, depths, num_heads)
        arguments.check_geometry(len(size.depths), patch_size, window_size, strides, out_indices)
        if pretrained and init_cfg:
            raise UserError("SwinBackbone: give pretrained or init_cfg, not both")
        super().__init__(
            {"type": "Pretrained", "checkpoint": pretrained} if pretrained else init_cfg
        )

        self.in_channels = in_channels
        self.out_indices = tuple(out_indices)
        self.frozen_stages = frozen_stages
        self.num_features = [size.embed_dims << stage for stage in range(len(size.depths))]

        embedding_type, block_type, merge_type, self._to_feature_map = _LAYERS[backend]
        patch_norm_cfg = norm_cfg if patch_norm else None
        self.patch_embed = embedding_type(in_channels, size.embed_dims, patch_size, patch_norm_cfg)
        self.absolute_pos_embed = None
        if use_abs_pos_embed:
            sides = [pretrain_img_size] if isinstance(pretrain_img_size, int) else pretrain_img_size
            self.pretrain_grid = (sides[0] // patch_size, sides[-1] // patch_size)
            tokens = self.pretrain_grid[0] * self.pretrain_grid[1]
            self.absolute_pos_embed = nn.Parameter(torch.zeros(1, tokens, size.embed_dims))
        self.drop_after_pos = nn.Dropout(drop_rate)

        options = BlockOptions(
            window_size=window_size,
            mlp_ratio=mlp_ratio,
            qkv_bias=qkv_bias,
            qk_scale=qk_scale,
            qk_term=qk_term,
            relative_position_bias=relative_position_bias,
            drop_rate=drop_rate,
            attn_drop_rate=attn_drop_rate,
            act_cfg=dict(act_cfg or {"type": "GELU"}),
            norm_cfg=norm_cfg,
        )
        rates = iter(torch.linspace(0, drop_path_rate, sum(size.depths), device="cpu").tolist())
        stages = []
        for index, channels in enumerate(self.num_features):
            heads = size.num_heads[index]
            blocks: list[nn.Module] = [
                block_type(channels, heads, shifted_windows and depth % 2 == 1, rate, options)
                for depth, rate in enumerate(islice(rates, size.depths[index]))
            ]
            is_last = index == len(size.depths) - 1
            merge = None if is_last else merge_type(channels, strides[index + 1], patch_norm_cfg)
            stages.append(Stage(blocks, merge, with_cp))
        self.stages = nn.ModuleList(stages)
        for index in self.out_indices:
            self.add_module(f"norm{index}", build_norm_layer(norm_cfg, self.num_features[index])[1])

        # Now as well as in train(): DDP and optimizers note what needs a gradient when built.
        self._freeze()

    def forward(self, images: Tensor) -> list[Tensor]:
        if images.ndim != 4 or images.shape[1] != self.in_channels:
            raise UserError(
                f"SwinBackbone takes images of shape [batch, {self.in_channels}, height, width], "
                f"not {list(images.shape)}"
            )
        x = self.patch_embed(images)
        if self.absolute_pos_embed is not None:
            table = self.absolute_pos_embed.unflatten(1, self.pretrain_grid).permute(0, 3, 1, 2)
            x = x + F.interpolate(table, x.shape[1:3], mode="bicubic").permute(0, 2, 3, 1)
        x = self.drop_after_pos(x)

        maps = []
        last = max(self.out_indices)
        stage: Any
        for index, stage in enumerate(self.stages):
            x = stage(x)
            if index in self.out_indices:
                maps.append(self._to_feature_map(x, getattr(self, f"norm{index}")))
            if index == last:
                break
            x = stage.downsample(x)
        return maps

    def init_weights(self) -> None:
        """Load the weights that `init_cfg` names or, without one, initialise as the authors do."""
        pretrained = arguments.pretrained_options(self.init_cfg) if self.init_cfg else None
        if self.absolute_pos_embed is not None:
            nn.init.trunc_normal_(self.absolute_pos_embed, std=0.02)
        if pretrained:
            MMLogger.get_current_instance().info(load_pretrained(self, **pretrained))
        else:
            self.apply(_initialise)
        self._is_init = True

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._freeze()
        return self

    def _freeze(self) -> None:
        if self.frozen_stages < 0:
            return
        norms = [getattr(self, f"norm{i}") for i in self.out_indices if i < self.frozen_stages]
        stages = islice(self.stages, self.frozen_stages)
        for module in (self.patch_embed, self.drop_after_pos, *stages, *norms):
            module.eval().requires_grad_(False)
        if self.absolute_pos_embed is not None:
            self.absolute_pos_embed.requires_grad_(False)


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    elif isinstance(module, WindowAttention) and module.relative_position_bias_table is not None:
        nn.init.trunc_normal_(module.relative_position_bias_table, std=0.02)
    elif isinstance(module, nn.LayerNorm):
        module.reset_parameters()
