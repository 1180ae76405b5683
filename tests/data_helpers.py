"""What the tests of datasets share."""

from unittest import mock

import numpy as np
import torch
from mmdet.datasets.transforms import LoadAnnotations
from mmengine.registry import DATASETS, METRICS, init_default_scope
from PIL import Image

from swin_mm.engine.config import find_config, load_config
from swin_mm.engine.fit_data import default_data, fit_test_data, fit_training_data

DETECTOR, SEGMENTOR = "mask_rcnn_swin_t_coco", "upernet_swin_t_ade20k"


def fitted(recipe, data=None):
    cfg = load_config(find_config(recipe))
    fit_training_data(cfg, data or default_data(cfg))
    init_default_scope(cfg.default_scope)
    return cfg


def fitted_for_test(recipe, data, trained=None, split="val"):
    cfg = load_config(find_config(recipe))
    cfg.work_dir = "tested"
    fit_test_data(cfg, data, trained, split)
    init_default_scope(cfg.default_scope)
    return cfg


def dataset(cfg, stage="train", **changes):
    with mock.patch("gc.collect"):  # mmengine's call is most of a small dataset's cost
        return DATASETS.build({**cfg[f"{stage}_dataloader"].dataset, **changes})


def objects(data):
    """Each object's box and class name."""
    names = data.metainfo["classes"]
    images = (data.get_data_info(index) for index in range(len(data)))
    return [[(i["bbox"], names[i["bbox_label"]]) for i in image["instances"]] for image in images]


def evaluate_ground_truth(cfg, stage="val", keep=slice(None)):
    """The metric's output for predictions that are the dataset's own labels."""
    data = dataset(cfg, stage)
    metric = METRICS.build(cfg[f"{stage}_evaluator"])
    metric.dataset_meta = data.metainfo
    for index in range(len(data)):
        if cfg.default_scope == "mmseg":
            truth = dict(data=torch.from_numpy(labels(data, index)))
            metric.process({}, [dict(gt_sem_seg=truth, pred_sem_seg=truth)])
            continue
        image = data.get_data_info(index)
        found = [instance for instance in image["instances"] if not instance["ignore_flag"]][keep]
        predictions = dict(
            bboxes=torch.tensor([instance["bbox"] for instance in found]),
            labels=torch.tensor([instance["bbox_label"] for instance in found]),
            scores=torch.ones(len(found)),
        )
        shape = (image["height"], image["width"])
        if "segm" in metric.metrics:
            masks = [LoadAnnotations()._poly2mask(instance["mask"], *shape) for instance in found]
            predictions["masks"] = torch.from_numpy(np.array(masks))
        metric.process(
            {}, [dict(img_id=image["img_id"], ori_shape=shape, pred_instances=predictions)]
        )
    return metric.evaluate(len(data))


def score_ground_truth(cfg, stage="val", keep=slice(None)):
    scores = evaluate_ground_truth(cfg, stage, keep)
    return tuple(scores[key] for key in ("coco/bbox_mAP", "coco/segm_mAP", "mIoU") if key in scores)


def labels(data, index=0):
    return data[index]["data_samples"].gt_sem_seg.data[0].numpy()


def rewrite_masks(root, change):
    for path in root.glob("masks/*/*.png"):
        change(np.array(Image.open(path))).save(path)


def each(kind, **changes):
    """An edit that sets fields of every record of one kind."""

    def change(contents):
        for record in contents[kind]:
            record.update({key: new(record) for key, new in changes.items()})

    return change


def first(kind, **changes):
    return lambda contents: contents[kind][0].update(changes)
