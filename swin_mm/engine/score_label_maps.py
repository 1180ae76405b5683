"""Scoring a folder of predicted label maps, without torch."""

from pathlib import Path

import numpy as np
from hotcoco.semantic import SemanticEval

from swin_mm.data.images import list_images
from swin_mm.data.inputs import label_map_names
from swin_mm.data.inspection import with_progress
from swin_mm.data.label_maps import IGNORE, LabelCoding, read_labels
from swin_mm.data.layouts import Split, find_test_split
from swin_mm.data.name_matching import match_names
from swin_mm.data.semantic import read_semantic
from swin_mm.errors import UserError, refuse_if_any


def score_label_maps(
    folder: Path, root: Path, split_name: str, notes: list[str]
) -> dict[str, float]:
    """In percent, as mmseg reports them. Adds to `notes` what the user should know."""
    if root.is_file():
        raise UserError(f"{folder} is taken to hold label maps, so --data must be a folder: {root}")
    split = find_test_split(root, "segmentation", split_name)
    if not split.labels:
        raise UserError(f"{split.images} has no label maps to score against")
    data = read_semantic({split_name: split})
    notes += data.notes
    pairs = data.pairs[split_name]
    predictions = _find_predictions(folder, [image for image, _ in pairs], split, notes)

    coding = LabelCoding({label: label for label in range(len(data.classes))})
    evaluation, faults = SemanticEval(data.classes, ignore_index=IGNORE), []
    steps = zip(predictions, pairs, strict=True)
    for path, (image, label_map) in with_progress(steps, "Scoring", len(pairs)):
        assert label_map
        try:
            found, actual = read_labels(path, coding), read_labels(label_map, data.coding)
            if found.shape != actual.shape:
                sizes = ["{1}×{0}".format(*labels.shape) for labels in (found, actual)]
                raise UserError(f"{path} is {sizes[0]}, but {image} is {sizes[1]}")
            evaluation.update(actual, found)
        except UserError as error:
            faults.append(str(error))
    refuse_if_any(faults, folder)

    results = evaluation.results()
    scores = {name: float(np.round(100 * results[name], 2)) for name in ("aAcc", "mIoU", "mAcc")}
    for metric in ("IoU", "Acc"):
        for name, row in zip(data.classes, results["per_class"], strict=True):
            if row[metric] >= 0:
                scores[f"class/{metric}/{name}"] = round(100 * row[metric], 2)
    return scores


def _find_predictions(
    folder: Path, images: list[Path], split: Split, notes: list[str]
) -> list[Path]:
    """One for each image."""
    pngs = (path for path in list_images(folder) if path.suffix.lower() == ".png")
    files = {path.relative_to(folder).with_suffix(".png").as_posix(): path for path in pngs}
    wanted = label_map_names([image.relative_to(split.images).as_posix() for image in images])
    places = match_names(files, wanted, split.images, folder)
    found = {place: files[name] for name, place in places.items()}
    missing = (place for place in range(len(images)) if place not in found)
    refuse_if_any([f"it has no {wanted[n]}, for {images[n]}" for n in missing], folder)
    if others := len(files) - len(found):
        notes.append(f"{others:,} label maps are for images outside the split, and are left out")
    return [found[place] for place in range(len(images))]
