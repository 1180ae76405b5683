# What Mask R-CNN and Cascade Mask R-CNN share: all but the box heads.
_base_ = ["swin_t.py"]


def _roi_extractor(size: int) -> dict:
    return dict(
        type="FastRoIExtractor",
        roi_layer=dict(type="RoIAlign", output_size=size, sampling_ratio=0),
        out_channels=256,
        featmap_strides=[4, 8, 16, 32],
    )


def _proposals(per_level: int) -> dict:
    nms = dict(type="nms", iou_threshold=0.7)
    return dict(nms_pre=per_level, max_per_img=1000, nms=nms, min_bbox_size=0)


model = dict(
    data_preprocessor=dict(type="DetDataPreprocessor", pad_mask=True, pad_size_divisor=32),
    backbone=dict(drop_path_rate=0.2),
    neck=dict(
        type="FastFPN",
        in_channels=[96, 192, 384, 768],
        out_channels=256,
        num_outs=5,
        conv_cfg=dict(type="FastConv2d"),
    ),
    rpn_head=dict(
        type="FastRPNHead",
        in_channels=256,
        feat_channels=256,
        anchor_generator=dict(
            type="AnchorGenerator", scales=[8], ratios=[0.5, 1.0, 2.0], strides=[4, 8, 16, 32, 64]
        ),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_means=[0.0] * 4, target_stds=[1.0] * 4),
        loss_cls=dict(type="CrossEntropyLoss", use_sigmoid=True, loss_weight=1.0),
    ),
    roi_head=dict(
        bbox_roi_extractor=_roi_extractor(7),
        mask_roi_extractor=_roi_extractor(14),
        mask_head=dict(
            type="FastMaskHead",
            num_convs=4,
            in_channels=256,
            conv_out_channels=256,
            num_classes=80,
            conv_cfg=dict(type="FastConv2d"),
            loss_mask=dict(type="CrossEntropyLoss", use_mask=True, loss_weight=1.0),
        ),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(
                type="FastMaxIoUAssigner",
                pos_iou_thr=0.7,
                neg_iou_thr=0.3,
                min_pos_iou=0.3,
                match_low_quality=True,
            ),
            sampler=dict(
                type="FastRandomSampler", num=256, pos_fraction=0.5, add_gt_as_proposals=False
            ),
            pos_weight=-1,
        ),
        rpn_proposal=_proposals(2000),
    ),
    test_cfg=dict(
        rpn=_proposals(1000),
        rcnn=dict(
            score_thr=0.05,
            nms=dict(type="nms", iou_threshold=0.5),
            max_per_img=100,
            mask_thr_binary=0.5,
        ),
    ),
)
