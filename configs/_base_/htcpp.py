# HTC++. The authors released no config: docs/recipes.md says which values are inferred.
_base_ = ["cascade.py", "coco_3x.py"]

_cascade = _base_.model.roi_head
model = dict(
    type="HybridTaskCascade",
    data_preprocessor=dict(pad_seg=True),
    neck=dict(type="GlobalAttentionFPN", drop_path_rate=0.2),
    roi_head=dict(
        type="HybridTaskCascadeRoIHead",
        interleaved=True,
        mask_info_flow=True,
        bbox_head=[
            dict(head, type="SoftNMSBBoxHead", reg_class_agnostic=True)
            for head in _cascade.bbox_head
        ],
        mask_head=[
            dict(_cascade.mask_head, type="FastHTCMaskHead", with_conv_res=stage > 0)
            for stage in range(3)
        ],
        semantic_roi_extractor=dict(_cascade.mask_roi_extractor, featmap_strides=[8]),
        semantic_head=dict(
            type="FusedSemanticHead",
            num_ins=5,
            fusion_level=1,
            seg_scale_factor=1 / 8,
            num_convs=4,
            in_channels=256,
            conv_out_channels=256,
            num_classes=183,
            conv_cfg=dict(type="FastConv2d"),
            loss_seg=dict(type="CrossEntropyLoss", ignore_index=255, loss_weight=0.2),
        ),
    ),
    train_cfg=dict(
        rcnn=[
            dict(stage, assigner=dict(stage.assigner, match_low_quality=True))
            for stage in _base_.model.train_cfg.rcnn
        ]
    ),
    test_cfg=dict(rcnn=dict(score_thr=0.001, nms=dict(type="soft_nms", method="linear"))),
)

train_dataloader = dict(
    dataset=dict(
        data_prefix=dict(seg="stuffthingmaps/train2017"),
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations", with_bbox=True, with_mask=True, with_seg=True),
            dict(type="BitmapInstaBoost"),
            dict(type="RandomResize", scale=[(1600, 400), (1600, 1400)], keep_ratio=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ],
    )
)
_base_.val_dataloader.dataset.pipeline[1].scale = (1600, 1400)
_base_.test_dataloader.dataset.pipeline[1].scale = (1600, 1400)
tta = dict(scales=[(1600, 1000), (1600, 1400), (1800, 1200), (1800, 1600)], flip=True)

train_cfg = dict(max_epochs=72)
_base_.param_scheduler[1].update(milestones=[63, 69], end=72)

del _cascade
