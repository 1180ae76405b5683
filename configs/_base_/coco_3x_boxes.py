# The "3x" COCO recipe for detectors without a mask head.
_base_ = ["coco_3x.py"]

_base_.train_dataloader.dataset.pipeline[1].with_mask = False
val_evaluator = dict(metric=["bbox"])
test_evaluator = val_evaluator
