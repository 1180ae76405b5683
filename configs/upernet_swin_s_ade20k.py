# UperNet with Swin-S.
_base_ = ["_base_/upernet.py", "_base_/ade20k_160k.py"]

model = dict(
    backbone=dict(
        arch="small",
        init_cfg=dict(checkpoint="hf://timm/swin_small_patch4_window7_224.ms_in1k"),
    ),
)
