"""Images in every form that cameras and editors save."""

import struct
import zlib
from pathlib import Path

import cv2
import mmcv
import numpy as np
import pytest
from data_helpers import DETECTOR, SEGMENTOR, dataset, fitted, fitted_for_test
from PIL import ExifTags, Image, ImageOps

from swin_mm.data.images import find_value_range, inspect_images, read_image
from swin_mm.errors import UserError


@pytest.fixture
def photo():
    colours = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((96, 64), Image.Resampling.BILINEAR)


def assert_reads_as(path, expected):
    found, expected = read_image(Path(path))[..., ::-1], np.int16(expected.convert("RGB"))
    assert found.shape == expected.shape
    assert np.abs(found - expected).mean() < 1.5


@pytest.mark.parametrize(
    "form", ["L.png", "LA.png", "RGBA.png", "P.png", "1.png", "CMYK.jpg", "CMYK.tif", "RGBA.tif"]
)
def test_every_mode_reads_as_pillow_shows_it(photo, form):
    photo.convert(form.partition(".")[0]).save(form)
    assert_reads_as(form, Image.open(form))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(photo, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    photo.save(f"turned.{suffix}", exif=exif)
    with open(f"turned.{suffix}", "rb") as file:  # noqa: PTH123
        assert_reads_as(f"turned.{suffix}", ImageOps.exif_transpose(Image.open(file)))


def test_photos_have_mmcvs_pixels(real_data):
    for path in sorted((real_data / "coco/val2017").iterdir())[:4]:
        assert np.array_equal(read_image(path), mmcv.imread(path))


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_images_give_the_pixels_of_their_8_bit_originals(scenes, bits):
    expected = dataset(fitted(DETECTOR, scenes), "val")[0]["inputs"]
    for path in scenes.glob("images/*"):
        cv2.imwrite(path, np.uint16(np.round(cv2.imread(path) / 255 * (2**bits - 1))))
    cfg = fitted(DETECTOR, scenes)
    assert dataset(cfg, "val")[0]["inputs"].equal(expected)

    # A darker test set is still scaled as the training set was.
    for path in scenes.glob("images/val*"):
        cv2.imwrite(path, cv2.imread(path, cv2.IMREAD_UNCHANGED) // 4)
    darker = dataset(fitted_for_test(DETECTOR, scenes, dataset(cfg).metainfo), "test")
    assert darker[0]["inputs"].max() == 64


def test_a_narrow_band_of_values_is_stretched(tmp_path):
    path = tmp_path / "thermal.tif"
    Image.fromarray(np.uint16([[7000, 7200, 8000]])).save(path)
    value_range = find_value_range(inspect_images([path], tmp_path))
    assert read_image(path, value_range)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp"])
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_truncated_files_are_refused(photo, suffix, share):
    photo.save(path := Path(f"cut.{suffix}"))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=f"cut.{suffix} is not a readable image"):
        read_image(path)


@pytest.mark.parametrize("side", [12_300, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(photo, side):
    photo.save(path := Path("huge.png"))
    contents = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + contents[24:29]
    path.write_bytes(contents[:12] + header + struct.pack(">I", zlib.crc32(header)) + contents[33:])
    with pytest.raises(UserError, match=r"huge\.png has more than the limit of 150,000,000"):
        read_image(path)


def test_too_large_a_file_is_refused_unread():
    with Path("large.tif").open("wb") as file:
        file.truncate(1_000_000_001)
    with pytest.raises(UserError, match=r"large\.tif has 1,000,000,001 bytes"):
        read_image(Path("large.tif"))


@pytest.mark.parametrize("size", [(1, 5000), (5000, 1)])
def test_very_thin_images_keep_a_pixel(scenes, edit, stripes, size):
    def make_thin(contents):
        contents["images"] = [dict(id=1, file_name="thin.png", width=width, height=height)]
        outline = [[0, 0, width, 0, width, height, 0, height]]
        contents["annotations"] = [dict(image_id=1, category_id=1, segmentation=outline)]

    width, height = size
    Image.new("RGB", size).save(scenes / "images/thin.png")
    edit(make_thin)
    for path in stripes.glob("*/*/a.*"):
        Image.new("L", size).save(path)
    np.random.seed(0)
    for recipe, root in ((DETECTOR, scenes), (SEGMENTOR, stripes)):
        cfg = fitted(recipe, root)
        for data in (dataset(cfg), dataset(cfg, "val")):
            assert all(data[0]["inputs"].numel() for _ in range(5))


def test_readers_are_replaced_at_any_depth(stripes):
    Image.fromarray(np.full((40, 60), 4095, np.uint16)).save(stripes / "images/val/a.jpg", "png")
    (stripes / "classes.txt").write_text("(ignore)\nmiddle\nright\n")
    views = [[dict(type="mmseg.LoadAnnotations")], [dict(type="PackSegInputs")]]
    pipeline = [dict(type="LoadImageFromFile"), dict(type="TestTimeAug", transforms=views)]
    sample = dataset(fitted(SEGMENTOR, stripes), "val", pipeline=pipeline)[0]
    assert sample["inputs"][0].min() == 255
    assert sample["data_samples"][0].gt_sem_seg.data[0, 1, ::20].tolist() == [255, 0, 1]
