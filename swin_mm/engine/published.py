"""The authors' figures for each recipe. This file imports nothing heavy: `swin-mm list` uses it."""

from typing import NamedTuple


class Published(NamedTuple):
    """Scores are on COCO val2017 or ADE20K val, in percent."""

    scores: str
    multi_scale_scores: str | None
    million_parameters: int
    giga_flops: int | None  # multiply-adds


FOOTNOTE = "* From the authors' repositories; not in the paper."
PUBLISHED = {
    "mask_rcnn_swin_t_coco": Published("46.0 box, 41.6 mask AP*", None, 48, 267),
    "mask_rcnn_swin_s_coco": Published("48.5 box, 43.3 mask AP*", None, 69, 359),
    "cascade_swin_t_coco": Published("50.5 box, 43.7 mask AP", None, 86, 745),
    "cascade_swin_s_coco": Published("51.8 box, 44.7 mask AP", None, 107, 838),
    "cascade_swin_b_coco": Published("51.9 box, 45.0 mask AP", None, 145, 982),
    "atss_swin_t_coco": Published("47.2 box AP", None, 36, 215),
    "sparse_rcnn_swin_t_coco": Published("47.9 box AP", None, 110, 172),
    "htcpp_swin_b_coco": Published("56.4 box, 49.1 mask AP", None, 160, 1043),
    "htcpp_swin_l_coco": Published("57.1 box, 49.5 mask AP", "58.0 box, 50.4 mask AP", 284, 1470),
    "upernet_swin_t_ade20k": Published("44.51 mIoU*", "46.1 mIoU", 60, 945),
    "upernet_swin_s_ade20k": Published("47.64 mIoU*", "49.3 mIoU", 81, 1038),
    "upernet_swin_b_ade20k_512": Published("48.13 mIoU*", "49.72 mIoU*", 121, 1188),
    "upernet_swin_b_ade20k": Published("50.04 mIoU*", "51.6 mIoU", 121, 1841),
    # The paper does not say at which input size it counted this one's FLOPs.
    "upernet_swin_l_ade20k": Published("52.05 mIoU*", "53.5 mIoU", 234, None),
}
