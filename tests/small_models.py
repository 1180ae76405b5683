"""Any recipe at a size that runs in a second or two."""

from pathlib import Path

from swin_mm.engine.config import find_config, load_config, nested_dicts
from swin_mm.weights.sizes import SIZES

FAMILIES = [
    *("mask_rcnn_swin_t_coco", "cascade_swin_t_coco", "htcpp_swin_b_coco"),
    *("atss_swin_t_coco", "sparse_rcnn_swin_t_coco", "upernet_swin_t_ade20k"),
]
_WIDTHS = {256: 16, 512: 16, 1024: 32, 2048: 32}
_WIDTH_KEYS = (
    *("in_channels", "out_channels", "feat_channels", "conv_out_channels", "fc_out_channels"),
    *("channels", "feedforward_channels", "proposal_feature_channel"),
)
_COUNTS = dict(num=8, nms_pre=30, max_per_img=10, num_proposals=10, score_thr=0.0)


def small_config(name):
    """One block a stage at a quarter of the width, under narrow heads with few proposals."""
    cfg = load_config(find_config(name))
    width = SIZES[cfg.model.backbone.arch].embed_dims // 4
    cfg.model.backbone.update(embed_dims=width, depths=(1, 1, 1, 1), init_cfg=None)
    for part in nested_dicts(cfg.model):
        for key in part.keys() & _WIDTH_KEYS:
            if isinstance(part[key], list):  # these two take the backbone's maps
                part[key] = [channels // 4 for channels in part[key]]
            elif (key, part.get("type")) == ("in_channels", "FastFCNHead"):
                part[key] //= 4
            else:
                part[key] = _WIDTHS.get(part[key], part[key])
        part.update({key: _COUNTS[key] for key in part.keys() & _COUNTS})
        if part.get("type") == "ATSSHead":
            part["norm_cfg"] = dict(type="GN", num_groups=4)
    return cfg


def write_small(name):
    cfg = small_config(name)
    for stage in ("train", "val", "test"):
        cfg[f"{stage}_dataloader"].num_workers = 0
    Path("small.py").write_text(cfg.pretty_text)
    return "small.py"
