"""Writing a trained model as an ONNX file that has been checked.

The graph is written node by node from the weights. A tracer would keep whichever branches on sizes
and values its example took, and mmdet's heads are full of them; it would also meet our fast paths.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from swin_mm.engine.files import replacing
from swin_mm.errors import UserError

_LIBRARIES = ("onnx", "onnxscript", "onnxruntime")
_LAST_PYTHON_WITH_RUNTIME = (3, 14)


def export_model(
    config: str | Path,
    checkpoint: Path,
    out: Path,
    backbone_only: bool = False,
    cfg_options: dict[str, Any] | None = None,
    *,
    report: Callable[[str], object],
) -> None:
    """`out` is written only once ONNX Runtime has given PyTorch's results from it."""
    _require_libraries()
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UserError(f"--out takes the name of a file that ends in .onnx, not {out}")

    from swin_mm.engine.export.check import check_file
    from swin_mm.engine.export.model import describe, to_onnx
    from swin_mm.engine.trained import load_trained

    trained = load_trained(config, checkpoint, cfg_options)
    try:
        metadata = describe(trained, backbone_only)
        contents = to_onnx(trained.model, backbone_only, metadata)
    except UserError as error:
        raise UserError(f"{config} cannot be exported: {error}") from error
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        report("Comparing ONNX Runtime's results with PyTorch's")
        for line in check_file(contents, trained.model):
            report(f"  {line}")
        with replacing(out) as file:
            file.write(contents)
    except (UserError, OSError) as error:
        raise UserError(f"{out} was not written: {error}") from error
    report(f"Wrote {out} ({len(contents) / 1e6:.1f} MB)")


def _require_libraries() -> None:
    if not (missing := [name for name in _LIBRARIES if not find_spec(name)]):
        return
    python = "Python {}.{}".format(*_LAST_PYTHON_WITH_RUNTIME)
    advice = f"Run `pip install '.[export]'` in swin_mm's folder, on {python}"
    if sys.version_info[:2] > _LAST_PYTHON_WITH_RUNTIME:
        advice += ": ONNX Runtime has no build for this Python. Your checkpoints work on both"
    raise UserError(f"export needs {', '.join(missing)}. {advice}.")
