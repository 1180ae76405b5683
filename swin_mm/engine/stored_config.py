"""The config inside a checkpoint. It is data from anywhere, so none of it is ever run."""

import ast
import re
from pathlib import Path
from typing import Any

import mmdet.registry
import mmseg.registry
from mmengine.registry import Registry

from swin_mm.engine.config import RunConfig, nested_dicts
from swin_mm.errors import UserError

_LIBRARIES = {"mmdet": mmdet.registry, "mmseg": mmseg.registry}
_MOST_CHARACTERS = 2_000_000
_NEEDED = {"default_scope", "model", "test_dataloader", "image_size"}
_STARTING_WEIGHTS = ("init_cfg", "pretrained")
_SCOPE = re.compile(r"^(mmdet|mmseg|swin_mm)\.")
_MMCV_OPS = {"nms", "soft_nms", "RoIAlign", "RoIPool"}  # mmdet finds these without a registry
# Registered classes unpickle the files that they are given, and pass some strings to eval().
_PLAIN_WORD = re.compile(r"[\w-]*")


def stored_config(contents: dict[str, Any], source: str | Path) -> RunConfig:
    """The model and the test pipeline of an opened checkpoint."""
    try:
        return _checked(_parse(contents["meta"].get("cfg")))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise UserError(
            f"The config in {source} cannot be used: {error}. Pass the run's config file too, as "
            "in swin_mm.load(checkpoint, config), if you trust it."
        ) from None


def _parse(text: object) -> dict[str, Any]:
    if not isinstance(text, str):
        raise ValueError("there is none")
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"it is past the limit of {_MOST_CHARACTERS:,} characters")
    values = {}
    for statement in ast.parse(text, "the config").body:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                if name in _NEEDED:
                    values[name] = _value(value)
            case _:
                raise ValueError(f"line {statement.lineno} is code, not data")
    return values


def _value(node: ast.expr) -> Any:
    """`ast.literal_eval`, and the dict(key=value) that mmengine writes."""
    match node:
        case ast.Call(ast.Name("dict"), [], keywords):
            return {keyword.arg: _value(keyword.value) for keyword in keywords}
        case ast.Call(ast.Name("dict"), [ast.Dict() as pairs], []):
            return _value(pairs)
        case ast.Dict(keys, values) if all(keys):
            return dict(zip(map(_value, filter(None, keys)), map(_value, values), strict=True))
        case ast.List(items):
            return list(map(_value, items))
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return ast.literal_eval(node)
    raise ValueError(f"line {node.lineno} is code, not data")


def _checked(values: dict[str, Any]) -> RunConfig:
    library = _LIBRARIES.get(values.get("default_scope", ""))
    datasets = nested_dicts(values.get("test_dataloader"))
    pipeline = next((part["pipeline"] for part in datasets if "pipeline" in part), None)
    if not (library and pipeline and isinstance(values.get("model"), dict)):
        raise ValueError("it has no mmdet or mmseg model with a test pipeline")
    for part in nested_dicts(values["model"]):
        part.update(dict.fromkeys(part.keys() & _STARTING_WEIGHTS))
    _check(values["model"], _names(library.MODELS) | _names(library.TASK_UTILS) | _MMCV_OPS)
    _check(pipeline, _names(library.TRANSFORMS))
    return RunConfig(values | {"test_dataloader": {"dataset": {"pipeline": pipeline}}})


def _names(registry: Registry) -> set[str]:
    """Asking the registry itself about a name would import the module of that name."""
    registry.import_from_location()
    return {*registry.module_dict, *(_names(registry.parent) if registry.parent else ())}


def _check(value: Any, types: set[str], key: object = None) -> None:
    if key == "type":
        if not isinstance(value, str) or _SCOPE.sub("", value) not in types:
            raise ValueError(f"it names the type {value!r}, which is not registered")
    elif key == "_scope_" and value not in _LIBRARIES:
        raise ValueError(f"it names the library {value!r}")
    elif isinstance(value, dict):
        for name, part in value.items():
            _check(part, types, name)
    elif isinstance(value, list | tuple):
        for part in value:
            _check(part, types, key)
    elif isinstance(value, str) and not _PLAIN_WORD.fullmatch(value):
        raise ValueError(f"it has {key}={value!r}, which could name a file or a program")
