"""The installed package, seen from fresh interpreters outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from swin_mm.compat.patches import warn_of_mixed_mmcv


def run(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


def test_mmdet_imports_first_and_builds_the_backbone_with_no_import_of_ours():
    code = (
        "import mmdet.models, mmseg.models, mmdet.registry, mmengine.model\n"
        "model = mmdet.registry.MODELS.build(dict(type='swin_mm.SwinBackbone'))\n"
        "print(type(mmengine.model.revert_sync_batchnorm(model)).__name__)"
    )
    assert run(code) == "SwinBackbone"


def test_importing_the_package_and_its_command_line_is_light():
    code = "import sys, swin_mm.cli; print({'torch', 'numpy', 'mmengine'} & set(sys.modules))"
    assert run(code) == "set()"


def test_an_extension_inside_mmcv_wins(tmp_path):
    Path("mmcv").mkdir()
    Path("mmcv/__init__.py").touch()
    Path("mmcv/_ext.py").write_text("origin = 'mmcv itself'")
    code = "import swin_mm, mmcv._ext; print(mmcv._ext.origin)"
    assert run(code, PYTHONPATH=str(tmp_path)) == "mmcv itself"


def test_mixed_mmcv_versions_print_the_repair_command(tmp_path, monkeypatch):
    for name, version in (("mmcv", "2.0.1"), ("mmcv_lite", "2.1.0")):
        folder = Path(f"{name}-{version}.dist-info")
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="pip uninstall -y mmcv mmcv-lite"):
        warn_of_mixed_mmcv()
