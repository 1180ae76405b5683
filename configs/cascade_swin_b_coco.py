# Cascade Mask R-CNN with Swin-B.
_base_ = ["_base_/cascade.py", "_base_/coco_3x.py", "_base_/coco_tta.py"]

model = dict(
    backbone=dict(
        arch="base",
        drop_path_rate=0.3,
        init_cfg=dict(checkpoint="hf://timm/swin_base_patch4_window7_224.ms_in1k"),
    ),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)
