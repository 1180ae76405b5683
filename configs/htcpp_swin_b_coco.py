# HTC++ with Swin-B, from ImageNet-22K weights.
_base_ = ["_base_/htcpp.py"]

model = dict(
    backbone=dict(
        arch="base",
        init_cfg=dict(checkpoint="hf://timm/swin_base_patch4_window7_224.ms_in22k"),
    ),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)
