# UperNet with an auxiliary head, for 512×512 crops.
_base_ = ["swin_t.py"]


def _head(loss_weight: float, **own: object) -> dict:
    return dict(
        **own,
        dropout_ratio=0.1,
        num_classes=150,
        conv_cfg=dict(type="FastConv2d"),
        norm_cfg=dict(type="SyncBN", requires_grad=True),
        align_corners=False,
        loss_decode=dict(type="CrossEntropyLoss", use_sigmoid=False, loss_weight=loss_weight),
    )


model = dict(
    type="FastEncoderDecoder",
    data_preprocessor=dict(type="SegDataPreProcessor", size=(512, 512), pad_val=0, seg_pad_val=255),
    backbone=dict(drop_path_rate=0.3),
    decode_head=_head(
        1.0,
        type="FastUPerHead",
        in_channels=[96, 192, 384, 768],
        in_index=[0, 1, 2, 3],
        pool_scales=(1, 2, 3, 6),
        channels=512,
    ),
    auxiliary_head=_head(
        0.4,
        type="FastFCNHead",
        in_channels=384,
        in_index=2,
        channels=256,
        num_convs=1,
        concat_input=False,
    ),
    train_cfg=dict(),
    test_cfg=dict(mode="whole"),
)

# For `swin-mm test --tta`. The authors multiply the test size, not the image's own, by 0.5 to 1.75.
tta = dict(scales=[(4 * short, short) for short in range(256, 897, 128)], flip=True)
