# Swin-T with Microsoft's ImageNet-1K weights.
model = dict(
    data_preprocessor=dict(
        mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True
    ),
    backbone=dict(
        type="SwinBackbone",
        arch="tiny",
        init_cfg=dict(
            type="Pretrained",
            checkpoint="hf://timm/swin_tiny_patch4_window7_224.ms_in1k",
            # The authors discard the classifier's last norm.
            final_norm=False,
        ),
    ),
)
