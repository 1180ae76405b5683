# Sparse R-CNN. The authors released no config; their ResNet-50 score implies 300 proposals.
_base_ = ["swin_t.py"]


def _box_head() -> dict:
    return dict(
        type="DIIHead",
        num_classes=80,
        num_ffn_fcs=2,
        num_heads=8,
        num_cls_fcs=1,
        num_reg_fcs=3,
        feedforward_channels=2048,
        in_channels=256,
        dropout=0.0,
        ffn_act_cfg=dict(type="ReLU", inplace=True),
        dynamic_conv_cfg=dict(
            type="DynamicConv",
            in_channels=256,
            feat_channels=64,
            out_channels=256,
            input_feat_shape=7,
            act_cfg=dict(type="ReLU", inplace=True),
            norm_cfg=dict(type="LN"),
        ),
        loss_bbox=dict(type="L1Loss", loss_weight=5.0),
        loss_iou=dict(type="GIoULoss", loss_weight=2.0),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True, gamma=2.0, alpha=0.25, loss_weight=2.0),
        bbox_coder=dict(
            type="DeltaXYWHBBoxCoder",
            clip_border=False,
            target_means=[0.0] * 4,
            target_stds=[0.5, 0.5, 1.0, 1.0],
        ),
    )


def _targets() -> dict:
    costs = [
        dict(type="FocalLossCost", weight=2.0),
        dict(type="BBoxL1Cost", weight=5.0, box_format="xyxy"),
        dict(type="IoUCost", iou_mode="giou", weight=2.0),
    ]
    return dict(
        assigner=dict(type="HungarianAssigner", match_costs=costs),
        sampler=dict(type="PseudoSampler"),
        pos_weight=1,
    )


model = dict(
    type="SparseRCNN",
    data_preprocessor=dict(type="DetDataPreprocessor", pad_size_divisor=32),
    backbone=dict(drop_path_rate=0.2),
    # Not FastConv2d: its maps are channels-last, and a compiled mmcv's RoIAlign misreads those.
    neck=dict(type="FPN", in_channels=[96, 192, 384, 768], out_channels=256, num_outs=4),
    rpn_head=dict(type="EmbeddingRPNHead", num_proposals=300, proposal_feature_channel=256),
    roi_head=dict(
        type="SparseRoIHead",
        num_stages=6,
        stage_loss_weights=[1] * 6,
        proposal_feature_channel=256,
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=2),
            out_channels=256,
            featmap_strides=[4, 8, 16, 32],
        ),
        bbox_head=[_box_head() for _ in range(6)],
    ),
    train_cfg=dict(rpn=None, rcnn=[_targets() for _ in range(6)]),
    test_cfg=dict(rpn=None, rcnn=dict(max_per_img=300)),
)
