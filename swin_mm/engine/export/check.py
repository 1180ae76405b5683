"""Comparing an ONNX file's results in ONNX Runtime with PyTorch's."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmseg.structures import SegDataSample
from torch import Tensor

from swin_mm.engine.export.detector import SCORE_THRESHOLD
from swin_mm.errors import UserError

# Images, height and width. They need no padding; some at every step; and less than one window.
_SHAPES = ((1, 224, 224), (1, 517, 333), (3, 27, 90))
_TOLERANCE = 1e-3
# Rounding can turn a near tie in NMS, or at a cap, the other way.
_MOST_OTHER_OBJECTS = 0.05

type Shapes = Sequence[tuple[int, int, int]]
type Outputs = dict[str, Tensor]


def check_file(contents: bytes, model: Any, shapes: Shapes = _SHAPES) -> Iterator[str]:
    """A line of report for each comparison. The first that fails raises `UserError`."""
    runtime = _Runtime(contents)
    if "boxes" not in runtime.outputs:
        yield from _compare(runtime, model, shapes)
        return
    shapes = [(1, height, width) for _, height, width in shapes]
    yield from _compare(runtime, model, shapes[-1:])
    # A trained detector finds nothing in a made-up image, unless every score counts.
    runtime = _Runtime(contents, score_threshold=0.0)
    with _every_score_counting(model.roi_head.test_cfg):
        yield from _compare(runtime, model, shapes, " with no score threshold")


class _Runtime:
    def __init__(self, contents: bytes, score_threshold: float | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_cpu_mem_arena = False  # it would hold each size's memory to the end
        options.log_severity_level = 4  # we report its errors
        if score_threshold is not None:
            # Kept here, since the session only borrows its memory.
            self._threshold = onnxruntime.OrtValue.ortvalue_from_numpy(
                np.array(score_threshold, np.float32)
            )
            options.add_initializer(SCORE_THRESHOLD, self._threshold)
        with _reporting_failure("to load it"):
            self._session = onnxruntime.InferenceSession(
                contents, options, ["CPUExecutionProvider"]
            )
        self.outputs = [output.name for output in self._session.get_outputs()]
        self.channels = self._session.get_inputs()[0].shape[1]

    def normalise(self, pixels: Tensor) -> Tensor:
        """By the file's metadata, which the comparison thus covers too."""
        metadata = self._session.get_modelmeta().custom_metadata_map
        order, mean, std = (json.loads(metadata[key]) for key in ("channel_order", "mean", "std"))
        ordered = pixels.flip(1) if order == "RGB" else pixels
        return (ordered - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)

    def __call__(self, images: Tensor) -> Outputs:
        with _reporting_failure(f"on images {list(images.shape)}"):
            results = self._session.run(None, {"images": images.numpy()})
        return dict(zip(self.outputs, map(torch.from_numpy, results), strict=True))


@contextmanager
def _reporting_failure(when: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors have no other base class
        raise UserError(f"ONNX Runtime fails {when}: {error}") from error


@contextmanager
def _every_score_counting(test_cfg: Any) -> Iterator[None]:
    usual, test_cfg.score_thr = test_cfg.score_thr, 0.0
    try:
        yield
    finally:
        test_cfg.score_thr = usual


def _compare(runtime: _Runtime, model: Any, shapes: Shapes, note: str = "") -> Iterator[str]:
    compare = _compare_objects if "boxes" in runtime.outputs else _compare_maps
    for count, height, width in shapes:
        pixels = _made_up_pixels(count, runtime.channels, height, width)
        images = runtime.normalise(pixels)
        results = _predict(model, pixels, images, runtime.outputs)
        agrees, finding = compare(runtime(images), dict(zip(runtime.outputs, results, strict=True)))
        case = "x".join(map(str, images.shape)) + note
        if not agrees:
            raise UserError(f"ONNX Runtime and PyTorch disagree at {case}: {finding}")
        yield f"{case}: {finding}"


def _made_up_pixels(count: int, channels: int, height: int, width: int) -> Tensor:
    """Blobs of several sizes under fine grain, so that no two places tie."""
    generator = torch.Generator().manual_seed(0)
    layers = [torch.rand(count, channels, side, side, generator=generator) for side in (4, 16, 256)]
    blend = torch.stack([F.interpolate(layer, (height, width)) for layer in layers]).mean(0)
    return (255 * blend).round()


@torch.no_grad()
def _predict(model: Any, pixels: Tensor, images: Tensor, outputs: list[str]) -> list[Tensor]:
    """The file's outputs by the path that `swin-mm test` takes. `pixels` are `images` as read."""

    def test_step(sample_type: type) -> list[Any]:
        size = tuple(pixels.shape[2:])
        facts = {"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)}
        samples = [sample_type(metainfo=facts) for _ in pixels]
        return model.test_step({"inputs": list(pixels.byte()), "data_samples": samples})

    if "boxes" in outputs:
        found = test_step(DetDataSample)[0].pred_instances
        return [found["bboxes" if name == "boxes" else name] for name in outputs]
    if "logits" in outputs:
        samples = test_step(SegDataSample)
        logits = torch.stack([sample.seg_logits.data for sample in samples])
        return [logits, torch.cat([sample.pred_sem_seg.data for sample in samples]).long()]
    return list(model.backbone(images))


def _compare_maps(found: Outputs, expected: Outputs) -> tuple[bool, str]:
    agrees, findings = True, []
    for name, values in expected.items():
        if found[name].shape != values.shape:
            return False, f"{name} is {list(found[name].shape)}, not {list(values.shape)}"
        if values.is_floating_point():
            gap = float((found[name] - values).abs_().max())
            agrees &= gap <= _TOLERANCE * max(float(values.abs().max()), 1)
            findings.append(f"{name} within {gap:.0e}")
        else:
            others = int((found[name] != values).sum())
            agrees &= others <= _TOLERANCE * values.numel()
            findings.append(f"{others} of {values.numel()} {name} differ")
    return agrees, ", ".join(findings)


def _compare_objects(found: Outputs, expected: Outputs) -> tuple[bool, str]:
    counts = len(found["boxes"]), len(expected["boxes"])
    if not all(counts):
        return counts[0] == counts[1], "{} objects, and {} in PyTorch".format(*counts)
    # Nearly equal scores may come in either order, so objects are paired by label and position.
    gaps = torch.cdist(expected["boxes"], found["boxes"], p=math.inf)
    gaps[expected["labels"][:, None] != found["labels"]] = math.inf
    score_gaps = (expected["scores"][:, None] - found["scores"]).abs()
    pairs = (gaps + score_gaps).argmin(1)  # boxes that the image's edge has flattened can coincide
    box_gaps, score_gaps = (x[torch.arange(len(pairs)), pairs] for x in (gaps, score_gaps))
    agree = (box_gaps <= _TOLERANCE * expected["boxes"].max()) & (score_gaps <= _TOLERANCE)
    for index, mask in enumerate(expected.get("masks", ())):
        others = (found["masks"][pairs[index]] != mask).count_nonzero()
        agree[index] &= others <= 1 + _TOLERANCE * mask.count_nonzero()
    same, total = len(pairs[agree].unique()), max(counts)
    finding = f"{same} of {total} objects agree"
    if not same:
        return False, finding
    finding += f", boxes within {box_gaps[agree].max():.0e} pixels"
    finding += f", scores within {score_gaps[agree].max():.0e}"
    return total - same <= math.ceil(_MOST_OTHER_OBJECTS * total), finding
