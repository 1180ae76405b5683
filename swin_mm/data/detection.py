"""Reading and checking a whole detection dataset."""

from collections.abc import Sequence
from dataclasses import dataclass

from swin_mm.data.coco import CocoFile, read_coco
from swin_mm.data.coco_handover import hand_over
from swin_mm.data.coco_images import check_images
from swin_mm.data.faults import Faults
from swin_mm.data.hold_out import describe_hold_out
from swin_mm.data.images import ImageFacts, find_value_range
from swin_mm.data.layouts import Split


@dataclass
class DetectionData:
    classes: list[str]
    splits: dict[str, Split]
    files: dict[str, CocoFile]
    value_range: tuple[int, int] | None  # of its 16-bit images
    notes: list[str]

    def image_count(self, split: str) -> int:
        return len(self.files[split].images)

    def class_counts(self, split: str) -> list[int]:
        counts = self.files[split].class_counts()
        return [counts[name] for name in self.classes]

    def most_objects(self) -> int:
        """In one image."""
        return max(file.most_objects() for file in self.files.values())


def read_detection(splits: dict[str, Split], classes: Sequence[str] | None = None) -> DetectionData:
    """Refuses with every fault at once. `classes` default to those of the first split."""
    faults, wholes, files, notes = Faults(), {}, {}, []
    images: list[ImageFacts] = []
    for index, (name, split) in enumerate(splits.items()):
        assert split.labels
        with faults.collecting():
            if split.labels not in wholes:  # a hold-out takes two splits from one file
                whole = wholes[split.labels] = read_coco(split.labels, split.images)
                faults.add(whole.faults, whole.path)
                readable, unusable = check_images(whole.images, split.images)
                faults.add(unusable, whole.path)
                images += readable
            whole = wholes[split.labels]
            file = files[name] = whole.part(split.part)
            if classes is None and index == 0 and not file.faults:
                classes = list(file.categories.values())
            faults.add(file.unknown_classes(classes) if classes else [], file.path)
            faults.add([] if file.faults else _emptiness(name, file, whole), file.path)
            notes += file.notes
            if split.part == "val":
                notes.append(describe_hold_out(len(file.images), len(whole.images), split.root))
    faults.refuse_if_any()
    hand_over(wholes.values())

    notes += [note for file in files.values() if (note := _describe_masks(file))]
    data = DetectionData(list(classes or ()), splits, files, find_value_range(images), notes)
    if "train" in files:
        notes += _compare_splits(data)
    data.notes = list(dict.fromkeys(notes))
    return data


def has_masks(file: CocoFile) -> bool:
    """Tools mix a few outlines into data that is mostly boxes, which teach no mask head."""
    return 2 * len(objects_without_masks(file)) < len(file.annotations)


def objects_without_masks(file: CocoFile) -> list[dict]:
    return [found for found in file.annotations if "segmentation" not in found]


def _emptiness(name: str, file: CocoFile, whole: CocoFile) -> list[str]:
    if not whole.images:
        return ["it has no images"]
    if file.annotations or name == "test":
        return []
    if whole.annotations:
        return ["with no validation split, it needs objects in two images, to hold one out"]
    return ["it has no annotations"]


def _describe_masks(file: CocoFile) -> str | None:
    lacking, total = len(objects_without_masks(file)), len(file.annotations)
    if lacking in (0, total):
        return None
    outcome = "a mask model needs them all" if has_masks(file) else "only the boxes are used"
    return f"{file.path}: {lacking} of {total} objects have no mask, so {outcome}"


def _compare_splits(data: DetectionData) -> list[str]:
    notes = []
    train, val = (data.files[name].class_counts() for name in ("train", "val"))
    if untrained := sorted(val.keys() - train.keys()):
        notes.append(f"These classes have objects in val but none in train: {', '.join(untrained)}")
    if data.splits["train"].images == data.splits["val"].images:
        first, second = ({i["file_name"] for i in file.images} for file in data.files.values())
        if shared := sorted(first & second):
            notes.append(
                f"{len(shared)} images, such as {shared[0]}, are in both train and val, so the "
                "scores will be too high"
            )
    return notes
