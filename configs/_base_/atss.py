# ATSS. The authors released no config, so the head is mmdet's.
_base_ = ["swin_t.py"]

model = dict(
    type="ATSS",
    data_preprocessor=dict(type="DetDataPreprocessor", pad_size_divisor=32),
    # ATSS starts at stride 8. An output that it skipped would leave a norm without gradients.
    backbone=dict(drop_path_rate=0.2, out_indices=(1, 2, 3)),
    neck=dict(
        type="FPN",
        in_channels=[192, 384, 768],
        out_channels=256,
        add_extra_convs="on_output",
        num_outs=5,
        conv_cfg=dict(type="FastConv2d"),
    ),
    bbox_head=dict(
        type="ATSSHead",
        num_classes=80,
        in_channels=256,
        stacked_convs=4,
        feat_channels=256,
        conv_cfg=dict(type="FastConv2d"),
        anchor_generator=dict(
            type="AnchorGenerator",
            ratios=[1.0],
            octave_base_scale=8,
            scales_per_octave=1,
            strides=[8, 16, 32, 64, 128],
        ),
        bbox_coder=dict(
            type="DeltaXYWHBBoxCoder", target_means=[0.0] * 4, target_stds=[0.1, 0.1, 0.2, 0.2]
        ),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True, gamma=2.0, alpha=0.25, loss_weight=1.0),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
        loss_centerness=dict(type="CrossEntropyLoss", use_sigmoid=True, loss_weight=1.0),
    ),
    train_cfg=dict(assigner=dict(type="ATSSAssigner", topk=9), allowed_border=-1, pos_weight=-1),
    test_cfg=dict(
        nms_pre=1000,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type="nms", iou_threshold=0.6),
        max_per_img=100,
    ),
)
