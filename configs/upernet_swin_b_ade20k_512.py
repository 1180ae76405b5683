# UperNet with Swin-B as the authors released it: ImageNet-1K weights and 512×512 crops.
_base_ = ["_base_/upernet.py", "_base_/ade20k_160k.py"]

model = dict(
    backbone=dict(
        arch="base",
        init_cfg=dict(checkpoint="hf://timm/swin_base_patch4_window7_224.ms_in1k"),
    ),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)
