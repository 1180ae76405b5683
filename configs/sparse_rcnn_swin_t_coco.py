# Sparse R-CNN with Swin-T.
_base_ = ["_base_/sparse_rcnn.py", "_base_/coco_3x_boxes.py", "_base_/coco_tta.py"]

# The paper is silent on clipping; this is Sparse R-CNN's own.
optim_wrapper = dict(clip_grad=dict(max_norm=1, norm_type=2))
