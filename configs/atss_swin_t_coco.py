# ATSS with Swin-T.
_base_ = ["_base_/atss.py", "_base_/coco_3x_boxes.py", "_base_/coco_tta.py"]
