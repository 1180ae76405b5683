# HTC++ with Swin-L, from ImageNet-22K weights.
_base_ = ["_base_/htcpp.py"]

model = dict(
    backbone=dict(
        arch="large",
        init_cfg=dict(checkpoint="hf://timm/swin_large_patch4_window7_224.ms_in22k"),
    ),
    neck=dict(in_channels=[192, 384, 768, 1536]),
)
