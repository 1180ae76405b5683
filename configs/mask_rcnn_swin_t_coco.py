# Mask R-CNN with Swin-T.
_base_ = ["_base_/mask_rcnn.py", "_base_/coco_3x.py", "_base_/coco_tta.py"]
