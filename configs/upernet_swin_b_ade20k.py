# UperNet with Swin-B, from ImageNet-22K weights, on 640×640 crops.
_base_ = ["_base_/upernet_640.py"]

model = dict(
    backbone=dict(
        arch="base",
        init_cfg=dict(checkpoint="hf://timm/swin_base_patch4_window7_224.ms_in22k"),
    ),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)
