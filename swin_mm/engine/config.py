"""Finding, loading and writing configs."""

from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from pprint import pformat
from typing import Any

from mmengine.config import Config

from swin_mm.data.layouts import Task
from swin_mm.errors import UserError

WORK_DIR_CONFIG = "config.py"

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, and beside it in a checkout.
RECIPES = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


class RunConfig(Config):
    """A config whose text form reads back exactly, whatever its strings hold."""

    @property
    def pretty_text(self) -> str:
        text = "".join(
            f"{key} = {pformat(value, width=100, compact=True, sort_dicts=False)}\n"
            for key, value in self.to_dict().items()
        )
        # mmengine expands {{...}} before it parses a file, even inside a class name.
        return text.replace("{{", r"{\x7b")


def find_config(name: str | Path) -> Path:
    """A path, or the name of a shipped recipe."""
    for path in (Path(name), RECIPES / f"{str(name).removesuffix('.py')}.py"):
        if path.is_file():
            return path
    recipes = ", ".join(sorted(path.stem for path in RECIPES.glob("*.py")))
    raise UserError(f"{name} is neither a config file nor one of the recipes: {recipes}")


def load_config(path: Path) -> RunConfig:
    try:
        loaded = Config.fromfile(path)
    except Exception as error:  # a config is a program, and may fail in any way
        raise UserError(f"{path} cannot be loaded: {type(error).__name__}: {error}") from error
    return RunConfig(loaded.to_dict())


def override(cfg: Config, options: dict[str, Any]) -> None:
    for key in options:
        # Heads look their settings up by name, so they would ignore a wrong one.
        if key.startswith(("model.train_cfg.", "model.test_cfg.")) and (meant := _meant(cfg, key)):
            raise UserError(f"--cfg-options: there is no {key}. Did you mean {' or '.join(meant)}?")
    try:
        cfg.merge_from_dict(options)
    except (KeyError, TypeError, AttributeError, AssertionError) as error:
        raise UserError(f"--cfg-options do not fit the config: {error}") from error


def _meant(cfg: Config, key: str) -> list[str]:
    """The keys that a new `key` misspells, or names with a level left out."""
    part: Any = cfg._cfg_dict
    names = key.split(".")
    for depth, name in enumerate(names):
        children = _children(part)
        if name in children:
            part = children[name]
            continue
        is_last = depth == len(names) - 1  # a new value is less suspect than a new group
        alike = get_close_matches(name, children, cutoff=0.8 if is_last else 0.6)
        alike = alike or [child for child in children if "_" in child and name.startswith(child)]
        alike += [f"{child}.{name}" for child in children if name in _children(children[child])]
        return [".".join([*names[:depth], other, *names[depth + 1 :]]) for other in alike]
    return []


def _children(part: object) -> dict[str, Any]:
    if isinstance(part, list):
        return {str(index): item for index, item in enumerate(part)}
    return {str(name): item for name, item in part.items()} if isinstance(part, dict) else {}


def still_there(cfg: Config, options: dict[str, Any]) -> dict[str, Any]:
    """The options that are not about a part which fitting has removed, such as a mask head."""

    def is_removed(key: str) -> bool:
        part: Any = cfg._cfg_dict
        for name in key.split(".")[:-1]:
            part = part.get(name, {}) if isinstance(part, dict) else part
        return part is None

    return {key: value for key, value in options.items() if not is_removed(key)}


def task_of(cfg: Config) -> Task:
    match cfg.get("default_scope"):
        case "mmdet":
            return "detection"
        case "mmseg":
            return "segmentation"
    raise UserError("The config must set default_scope to 'mmdet' or 'mmseg'")


def nested_dicts(value: object) -> Iterator[dict[str, Any]]:
    """Every dict at any depth of a config's value, outermost first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from nested_dicts(item)


def default_work_dir(path: Path, cfg: Config) -> Path:
    if path.name == WORK_DIR_CONFIG and "work_dir" in cfg:  # a run's own, wherever it now is
        return path.parent
    return Path(cfg.get("work_dir") or Path("work_dirs", path.stem))
