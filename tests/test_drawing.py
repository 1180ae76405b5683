import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from swin_mm.data import lettering
from swin_mm.data.drawing import Drawn, Painter, as_jpeg
from swin_mm.data.patches import Patch, rle_of

RED, BLUE = (255, 0, 0), (0, 0, 255)
RARE = "\U000f0123"  # for private use, so no real font has it


def test_masks_are_tinted_in_place_and_the_image_is_left_alone():
    image = np.full((500, 700, 3), 100, np.uint8)
    mask = rle_of([Patch(200, 100, np.ones((80, 50), np.uint8))], 500, 700)
    picture = Painter(["a"], [RED]).objects(image, [Drawn((200, 100, 400, 300), 0, "9%", mask)])
    assert picture[140, 225].tolist() == [60, 60, 162]
    assert picture[300, 300].tolist() == [0, 0, 255]
    assert (picture[105:295, 255:395] == 100).all()
    assert (image == 100).all()


def test_ignored_pixels_stay_as_they_are():
    labels = np.repeat(np.uint8([0, 255, 1]), 220)[None].repeat(300, axis=0)
    picture = Painter("ab", [RED, BLUE]).label_map(np.zeros((300, 660, 3), np.uint8), labels)
    assert picture[-1, 110::220].tolist() == [[0, 0, 128], [0, 0, 0], [128, 0, 0]]


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 1), (2, 70_000)])
def test_any_shape_makes_a_picture(shape):
    painter, image = Painter(["$\\bad$\n" + "long " * 99], [RED]), np.zeros((*shape, 3), np.uint8)
    mask = rle_of([Patch(0, 0, np.ones(shape, np.uint8))], *shape)
    for picture in (
        painter.objects(image, [Drawn((0, 0, *shape[::-1]), 0, "", mask)]),
        painter.label_map(image, np.zeros(shape, np.uint8)),
    ):
        assert picture.any()
        assert as_jpeg(picture).startswith(b"\xff\xd8")


def test_letters_are_joined_and_run_in_their_own_direction():
    def width(text):
        return lettering.lettering(text, 40).shape[1]

    assert width("ببببب") < 0.7 * width("\u200c".join("ببببب"))
    tall_first = lettering.lettering("לווו", 40)
    top_row = tall_first[np.flatnonzero(tall_first.any(axis=1))[0]]
    assert top_row.argmax() > len(top_row) / 2


def test_a_missing_letter_comes_from_an_installed_font_or_is_reported(monkeypatch):
    with pytest.warns(UserWarning, match="apt install fonts-noto"):
        assert lettering.legible_names(["шар", f"a{RARE}"]) == ["шар", "class 1 a"]

    square = TTGlyphPen(None)
    square.moveTo((0, 0))
    for corner in ((0, 700), (700, 700), (700, 0)):
        square.lineTo(corner)
    square.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "square"])
    font.setupCharacterMap({ord(RARE): "square"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": square.glyph()})
    font.setupHorizontalMetrics(dict.fromkeys([".notdef", "square"], (800, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Square", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save("square.ttf")
    monkeypatch.setattr(lettering, "_installed_fonts", lambda: [__file__, "square.ttf"])
    lettering._font_with.cache_clear()
    assert lettering.legible_names([f"a{RARE}"]) == [f"a{RARE}"]
    assert (lettering.lettering(RARE, 100) == 255).sum() == pytest.approx(49**2, rel=0.1)
    lettering._font_with.cache_clear()
