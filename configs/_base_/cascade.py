# Cascade Mask R-CNN with the paper's box heads: four convolutions, SyncBN and a GIoU loss.
_base_ = ["two_stage.py"]


def _box_head(position_std: float, size_std: float) -> dict:
    return dict(
        type="FastBBoxHead",
        num_shared_convs=4,
        num_shared_fcs=1,
        in_channels=256,
        conv_out_channels=256,
        fc_out_channels=1024,
        roi_feat_size=7,
        num_classes=80,
        bbox_coder=dict(
            type="DeltaXYWHBBoxCoder",
            target_means=[0.0] * 4,
            target_stds=[position_std, position_std, size_std, size_std],
        ),
        reg_class_agnostic=False,
        reg_decoded_bbox=True,
        conv_cfg=dict(type="FastConv2d"),
        norm_cfg=dict(type="SyncBN", requires_grad=True),
        loss_cls=dict(type="CrossEntropyLoss", use_sigmoid=False, loss_weight=1.0),
        loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
    )


def _targets(iou: float) -> dict:
    thresholds = dict(pos_iou_thr=iou, neg_iou_thr=iou, min_pos_iou=iou)
    return dict(
        assigner=dict(type="FastMaxIoUAssigner", match_low_quality=False, **thresholds),
        sampler=dict(
            type="FastRandomSampler", num=512, pos_fraction=0.25, add_gt_as_proposals=True
        ),
        mask_size=28,
        pos_weight=-1,
    )


model = dict(
    type="CascadeRCNN",
    rpn_head=dict(loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9, loss_weight=1.0)),
    roi_head=dict(
        type="FastCascadeRoIHead",
        num_stages=3,
        stage_loss_weights=[1, 0.5, 0.25],
        bbox_head=[_box_head(0.1, 0.2), _box_head(0.05, 0.1), _box_head(0.033, 0.067)],
    ),
    train_cfg=dict(
        rpn=dict(allowed_border=0),
        rpn_proposal=dict(max_per_img=2000),
        rcnn=[_targets(0.5), _targets(0.6), _targets(0.7)],
    ),
)
