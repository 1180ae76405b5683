"""Reading a file of COCO results."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from swin_mm.data.limits import MOST_COCO_BYTES, read_bytes
from swin_mm.errors import UserError

_Number = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]  # which rules out NaN too
_Id = int | float | str


class Result(msgspec.Struct, gc=False):
    category_id: _Id
    score: _Number
    image_id: _Id | None = None
    file_name: str | None = None
    category_name: str | None = None
    bbox: tuple[_Number, _Number, _Number, _Number] | None = None
    segmentation: dict[str, Any] | list[Any] | None = None


def read_results(path: Path) -> list[Result]:
    contents = read_bytes(path, MOST_COCO_BYTES)
    try:
        try:
            return msgspec.json.decode(contents, type=list[Result])
        except msgspec.ValidationError:
            raise
        except ValueError:  # Python's parser also takes a BOM, UTF-16, NaN and lone surrogates
            return msgspec.convert(json.loads(contents), list[Result])
    except msgspec.ValidationError as error:
        raise UserError(f"{path} cannot be used: {_cause(str(error))}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not readable JSON: {error}") from None


def _cause(message: str) -> str:
    if not (found := re.fullmatch(r"(.*) - at `\$\[(\d+)\]\.?(.*)`", message)):
        return "it is not a list of results, each with category_id, score, and bbox or segmentation"
    cause, number, field = found.groups()
    cause = "Expected a finite number" if "e+300" in cause else cause
    return f"result {number}{field and f', {field}'}: {cause}"
