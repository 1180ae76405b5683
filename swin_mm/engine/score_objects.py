"""Scoring a file of COCO results, without torch."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swin_mm.data.coco import MALFORMED, CocoFile, describe_error, parse_id, read_coco
from swin_mm.data.coco_objects import encode_outline
from swin_mm.data.coco_results import Result, read_results
from swin_mm.data.detection import objects_without_masks
from swin_mm.data.layouts import find_test_split
from swin_mm.data.limits import MOST_PIXELS
from swin_mm.data.name_matching import match_names
from swin_mm.det.average_precision import Detections, GroundTruth, Masks, detection_cap
from swin_mm.errors import UserError, refuse_if_any

type _Numbered = dict[int, Result]  # by place in the file, for messages


def score_objects(
    path: Path, data: Path, split: str, max_detections: int | None, notes: list[str]
) -> dict[str, float]:
    """`data` is a COCO file or a dataset's folder. Adds to `notes` what the user should know."""
    whole, file = _read_truth(data, split)
    truth = GroundTruth(file)
    notes += file.notes

    every_result = read_results(path)
    ids = _image_ids(every_result, whole, path)
    results = {n: found for n, found in enumerate(every_result) if ids[n] in truth.image_ranks}
    if every_result and not results:
        first = every_result[0].file_name or f"image_id {every_result[0].image_id}"
        raise UserError(
            f"{path} has no result for an image of {file.path}. Its first is for {first}, and "
            f"the images to score are such as {file.images[0]['file_name']}."
        )
    if others := len(every_result) - len(results):
        notes.append(f"{others:,} results are for images outside the split, and are left out")

    images = np.array([truth.image_ranks[ids[number]] for number in results], int)
    classes = _class_ranks(results, file, truth, path, notes)
    scores = np.array([found.score for found in results.values()])
    cap = max_detections or detection_cap(whole.most_objects())
    _, counts = np.unique(
        (images * len(truth.class_ranks) + classes)[classes >= 0], return_counts=True
    )
    if (most := counts.max(initial=0)) > cap:
        notes.append(
            f"An image has {most:,} results of one class, and only the best {cap:,} count. "
            "--max-detections changes that."
        )
    figures: dict[str, float] = {}
    for shapes in _shapes(results, ids, file, path, notes):
        figures |= truth.score(Detections(images, classes, scores, shapes), cap)
    return figures


def _read_truth(data: Path, split_name: str) -> tuple[CocoFile, CocoFile]:
    """A whole file, and its part that is scored."""
    if data.is_dir():
        split = find_test_split(data, "detection", split_name)
        assert split.labels
        whole = read_coco(split.labels, split.images)
        file = whole.part(split.part)
    else:
        whole = file = read_coco(data, None)
    faults = file.faults + [
        f"image {image['id']} has more than the limit of {MOST_PIXELS:,} pixels"
        for image in file.images
        if max(image["width"], 1) * max(image["height"], 1) > MOST_PIXELS
    ]
    refuse_if_any(faults or ["it has no objects"] * (not file.annotations), file.path)
    return whole, file


def _image_ids(results: list[Result], file: CocoFile, path: Path) -> list[Any]:
    """Each result's image's id in `file`, or None for a file name that is not there."""
    names = dict.fromkeys(found.file_name for found in results if found.file_name)
    listed = [image["file_name"] for image in file.images]
    places = match_names(names, listed, file.folder, path) if names else {}
    by_name = {name: file.images[place]["id"] for name, place in places.items()}

    known = {parse_id(image["id"]): image["id"] for image in file.images}
    given = dict.fromkeys(found.image_id for found in results if not found.file_name)
    by_id = {value: known.get(parse_id(value)) for value in given}
    faults = [
        "a result has neither image_id nor file_name"
        if value is None
        else f"image_id {value} is not in {file.path}"
        for value, image in by_id.items()
        if image is None
    ]
    refuse_if_any(faults, path)
    return [by_name.get(r.file_name) if r.file_name else by_id[r.image_id] for r in results]


def _class_ranks(
    results: _Numbered, file: CocoFile, truth: GroundTruth, path: Path, notes: list[str]
) -> NDArray[np.integer]:
    """By name where there is one, since `predict`'s ids are those of the training split."""
    given = [(found.category_name, found.category_id) for found in results.values()]
    ranks, faults, unlisted = {}, [], []
    for name, category in dict.fromkeys(given):
        own = name or file.categories.get(parse_id(category), "")  # type: ignore[arg-type]
        own = unicodedata.normalize("NFC", own.strip())
        ranks[name, category] = truth.class_ranks.get(own, -1)
        if not own:
            ids = f"{min(file.categories)} to {max(file.categories)}"
            faults.append(f"category_id {category} is not in {file.path}, whose ids go from {ids}")
        elif own not in truth.class_ranks:
            unlisted.append(own)
    refuse_if_any(faults, path)
    if unlisted:
        message = f"{path} has classes that {file.path} lacks, such as {', '.join(unlisted[:10])}"
        if len(unlisted) == len(ranks):
            raise UserError(f"{message}, and no others")
        notes.append(f"{message}. They are left out.")
    return np.array([ranks[key] for key in given], int)


def _shapes(
    results: _Numbered, image_ids: list[Any], file: CocoFile, path: Path, notes: list[str]
) -> Iterator[NDArray[np.floating] | Masks]:
    """The boxes, then the masks, of which one may be absent. Finding nothing scores 0 for both."""
    has_boxes, has_masks = (_all_have(field, results, path) for field in ("bbox", "segmentation"))
    if not (has_boxes or has_masks):
        raise UserError(f"{path} cannot be used: its results have neither bbox nor segmentation")
    if has_masks and (lacking := len(objects_without_masks(file))):
        cause = f"{lacking:,} of the {len(file.annotations):,} objects of {file.path} have no mask"
        if not has_boxes:
            raise UserError(f"{path} holds only masks, but {cause}")
        notes.append(f"{cause}, so only boxes are scored")
        has_masks = False
    if has_boxes:
        yield _boxes(results, path)
    if has_masks:
        yield _masks(results, image_ids, file, path)


def _all_have(field: str, results: _Numbered, path: Path) -> bool:
    """Whether all do. Refuses if only some do."""
    lacking = [number for number, found in results.items() if getattr(found, field) is None]
    if len(lacking) < len(results):
        refuse_if_any([f"result {n} has no {field}, though others do" for n in lacking], path)
    return not lacking


def _boxes(results: _Numbered, path: Path) -> NDArray[np.floating]:
    boxes = np.array([found.bbox for found in results.values()]).reshape(-1, 4)
    inverted = np.array(list(results))[(boxes[:, 2:] < 0).any(axis=1)].tolist()
    refuse_if_any([f"result {n}: its bbox has a negative width or height" for n in inverted], path)
    return boxes


def _masks(results: _Numbered, image_ids: list[Any], file: CocoFile, path: Path) -> Masks:
    images = {image["id"]: image for image in file.images}
    sizes = {key: [image["height"], image["width"]] for key, image in images.items()}
    masks: list[Any] = [found.segmentation for found in results.values()]
    # Compressed RLE of the right size is by far the commonest, and hotcoco checks that in bulk.
    with suppress(*MALFORMED):
        if all(
            type(mask["counts"]) is str and mask["size"] == sizes[image_ids[number]]
            for number, mask in zip(results, masks, strict=True)
        ):
            return Masks(masks)
    faults = []
    for place, number in enumerate(results):
        try:
            masks[place] = encode_outline(masks[place], images[image_ids[number]])
            Masks([masks[place]])
        except MALFORMED as error:
            faults.append(f"result {number}: {describe_error(error)}")
    refuse_if_any(faults, path)
    return Masks(masks)
