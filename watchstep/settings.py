"""Typed settings on pydantic: dotted keys, values typed as text, and errors that name the key."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

import numpy as np
import pydantic
import yaml

from watchstep.errors import InputError, check_range, unknown

MAX_FILE_BYTES = 1 << 20
EXPECTED = {  # by the first word of pydantic's type of error
    "int": "a whole number, such as 2000000 or 2e6",
    "float": "a number, such as 0.5",
    "finite": "a number, such as 0.5",
    "bool": "true or false",
    "string": "text",
    "dict": "a dict",
}


def Within(low: float, high: float) -> Any:
    """The inclusive range of a number: `Annotated[int, Within(1, 10)]`."""

    def check(value: float) -> float:
        check_range("{key}", value, low, high)
        return value

    return pydantic.AfterValidator(check)


class Settings(pydantic.BaseModel):
    """A frozen group of settings, converted and checked on creation. `prefix` leads its keys in a `Config`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    prefix: ClassVar[str] = ""

    def __init__(self, **values: Any) -> None:
        fields = type(self).model_fields
        parsed = {key: _parse(x, fields[key].annotation if key in fields else float) for key, x in values.items()}
        try:
            super().__init__(**parsed)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0]) if problem["loc"] else ""
            if problem["type"] == "extra_forbidden":
                raise unknown("setting", self.prefix + key, [self.prefix + name for name in fields]) from None
            hint = fields[key].annotation if key in fields else None
            raise _explain(problem, self.prefix + key, values.get(key), hint) from None

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return dict(flatten(self.model_dump()))

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`, given as `{"ppo.robots": 64}` or `{"ppo": {"robots": 64}}`."""
        tree, valid = self.model_dump(), {key.lower(): key for key in self._keys()}
        for key, value in self._completed(dict(flatten(changes))).items():
            if value in ("", None) and isinstance(tree.get(key), dict):
                continue  # a section's heading with nothing under it
            if key not in valid:
                raise self._unknown(key, [known for known in valid if known.endswith("." + key)] or list(valid))
            section, _, name = valid[key].rpartition(".")
            (tree[section] if section else tree)[name] = value
        return type(self)(**tree)

    def _keys(self) -> list[str]:
        """The dotted keys that `override` takes."""
        return list(self.flat())

    def _completed(self, changes: dict[str, Any]) -> dict[str, Any]:
        """`changes`, with any that follow from them."""
        return changes

    def _unknown(self, key: str, nearby: list[str]) -> InputError:
        return unknown("setting", key, nearby)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings under dotted, lower-case keys."""
    for name, value in tree.items():
        key = prefix + str(name).strip().lower().replace("-", "_")
        value = value.model_dump() if isinstance(value, Settings) else value
        if isinstance(value, Mapping):
            yield from flatten(value, key + ".")
        else:
            yield key, value


def convert(key: str, value: Any, hint: Any) -> Any:
    """Return `value` as the type `hint`, parsing it if it is text. Errors name `key`."""
    try:
        return _adapter(hint).validate_python(_parse(value, hint))
    except pydantic.ValidationError as error:
        raise _explain(error.errors()[0], key, value, hint) from None


@functools.lru_cache(maxsize=64)
def _adapter(hint: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(hint, config={"allow_inf_nan": False})


def _parse(value: Any, hint: Any) -> Any:
    """Read the spellings that people type and pydantic does not take: 2e6, PAPER, and lists as 5,5."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _parse(value, args[0])
    if origin is tuple:
        if isinstance(value, str):
            value = [item.strip(" '\"") for item in value.strip("[]() ").split(",") if item.strip()]
        items = value if isinstance(value, list | tuple | range | np.ndarray) else [value]
        return [_parse(item, args[0]) for item in items] or None
    if origin is Literal or hint is bool:
        return str(value).strip().lower()
    if hint in (int, float):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return None if isinstance(value, bool) else float(value)
    if hint is str and isinstance(value, type):
        return f"{value.__module__}:{value.__name__}"
    if hint is str and isinstance(value, Path | int | float):  # papermill reads a folder called 2027 as a number
        return str(value)
    return value


def _explain(problem: Any, key: str, value: Any, hint: Any) -> InputError:
    """Turn one of pydantic's errors into a line that names `key`."""
    kind, choices = problem["type"], get_args(hint)
    if kind == "value_error":
        return InputError(str(problem["ctx"]["error"]).replace("{key}", key, 1))
    if kind == "literal_error":
        return unknown(key, problem["input"], choices)
    expected = EXPECTED.get(kind.partition("_")[0], "a group of settings")
    if len(problem["loc"]) > 1 and get_origin(hint) is dict:
        return InputError(f"{key}: the entry {problem['loc'][1]!r} is wrong. {problem['msg']}.")
    if kind in ("tuple_type", "too_long", "missing"):
        expected = f"a list of {'one or more' if Ellipsis in choices else len(choices)} values"
    return InputError(f"{key} must be {expected}; got {value!r}.")


def parse_yaml(path: Path, parse: Callable[[bytes], Any], mapping: type) -> Any:
    """What `parse` makes of a small YAML file, which must be a `mapping`."""
    if not path.is_file():
        raise InputError(f"There is no settings file at {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the 1 MB limit for a settings file.")
    try:
        root = parse(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, mapping):
        raise InputError(f"{path} must hold lines of the form `key: value`.")
    return root


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a file of settings into dotted keys. Values stay text until `convert` knows their type."""
    root, flat = parse_yaml(path, lambda text: yaml.compose(text, yaml.BaseLoader), yaml.MappingNode), dict[str, Any]()
    for key, value in _leaves(path, root, ""):
        if flat.setdefault(key, value) != value:
            raise InputError(f"{path} sets {key} twice, to {flat[key]} and to {value}.")
    return flat


def _leaves(path: Path, section: yaml.MappingNode, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, node in section.value:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if isinstance(node, yaml.MappingNode) and not prefix:
            yield from _leaves(path, node, f"{name.value}.")
        elif all(isinstance(item, yaml.ScalarNode) for item in (name, *items)):
            value = node.value if isinstance(node, yaml.ScalarNode) else [item.value for item in items]
            yield from flatten({prefix + name.value: value})
        else:
            raise InputError(f"{path}, line {name.start_mark.line + 1}: settings are nested too deeply.")
