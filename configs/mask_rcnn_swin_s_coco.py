# Mask R-CNN with Swin-S.
_base_ = ["_base_/mask_rcnn.py", "_base_/coco_3x.py", "_base_/coco_tta.py"]

model = dict(
    backbone=dict(
        arch="small",
        init_cfg=dict(checkpoint="hf://timm/swin_small_patch4_window7_224.ms_in1k"),
    ),
)
