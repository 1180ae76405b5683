"""What pyproject.toml cannot say: where the configs and the start-up files go."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithStartupFiles(build_py):
    """Put `startup/*` at the root of the wheel, so that pip installs and removes them."""

    def run(self) -> None:
        super().run()
        # An editable build discards build_lib; install_lib is the root of its wheel.
        install = self.get_finalized_command("install")
        root = install.install_lib if self.editable_mode else self.build_lib
        for file in Path("startup").iterdir():
            self.copy_file(str(file), str(Path(root, file.name)))


setup(
    packages=[*find_packages(include=["swin_mm*"]), "swin_mm.configs", "swin_mm.configs._base_"],
    package_dir={"swin_mm.configs": "configs"},
    package_data={"swin_mm": ["py.typed"]},
    cmdclass={"build_py": BuildWithStartupFiles},
)
