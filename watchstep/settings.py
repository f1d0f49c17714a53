"""Typed, range-checked dataclasses that can be read from YAML and from the command line."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args, get_origin, get_type_hints

import numpy as np
import yaml

from watchstep.errors import InputError, check_range, unknown

MAX_FILE_BYTES = 1 << 20


class Within(NamedTuple):
    """The inclusive range of a number: `Annotated[int, Within(1, 10)]`."""

    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Settings:
    """A frozen dataclass whose fields are converted to their annotated types, and checked, on creation."""

    def __post_init__(self) -> None:
        for name, hint in _hints(type(self)).items():
            object.__setattr__(self, name, convert(name, getattr(self, name), hint))

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return dict(flatten(dataclasses.asdict(self)))

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`, given as `{"ppo.robots": 64}` or `{"ppo": {"robots": 64}}`."""
        valid = self.flat()
        flat = dict(flatten(changes))
        for key, value in flat.items():
            if key in valid or (value in ("", None) and isinstance(getattr(self, key, None), Settings)):
                continue  # the second is a section's heading with nothing under it
            same_name = [known for known in valid if known.endswith("." + key)]
            raise unknown("setting", key, same_name or valid)
        return self._replace(flat, prefix="")

    def _replace(self, flat: Mapping[str, Any], prefix: str) -> Self:
        values: dict[str, Any] = {}
        for name, hint in _hints(type(self)).items():
            current, key = getattr(self, name), prefix + name
            if isinstance(current, Settings):
                values[name] = current._replace(flat, key + ".")
            elif key in flat:
                values[name] = convert(key, flat[key], hint)
        return dataclasses.replace(self, **values)


_hints: Callable[[type], dict[str, Any]] = functools.cache(functools.partial(get_type_hints, include_extras=True))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings under dotted, lower-case keys."""
    for name, value in tree.items():
        key = prefix + str(name).strip().lower().replace("-", "_")
        value = dataclasses.asdict(value) if isinstance(value, Settings) else value
        if isinstance(value, Mapping):
            yield from flatten(value, key + ".")
        else:
            yield key, value


def convert(key: str, value: Any, hint: Any) -> Any:
    """Return `value` as the type `hint`, parsing it if it is text. Errors name `key`."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        value = convert(key, value, args[0])
        check_range(key, value, *args[1])
    elif origin is Literal:
        value = str(value).strip().lower()
        if value not in args:
            raise unknown(key, value, args)
    elif origin is tuple:
        value = _convert_tuple(key, value, args)
    elif hint is bool:
        words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
        if str(value).strip().lower() not in words:
            raise InputError(f"{key} must be true or false; got {value!r}.")
        value = words[str(value).strip().lower()]
    elif hint in (int, float):
        value = _convert_number(key, value, hint)
    elif hint is str and isinstance(value, Path | int | float):  # papermill reads a folder called 2027 as a number
        value = str(value)
    elif not isinstance(value, hint):
        raise InputError(f"{key} must be {'text' if hint is str else 'a ' + hint.__name__}; got {value!r}.")
    return value


def _convert_number(key: str, value: Any, kind: type) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = np.nan
    if isinstance(value, bool) or not np.isfinite(number) or (kind is int and number % 1):
        example = "a whole number, such as 2000000 or 2e6" if kind is int else "a number, such as 0.5"
        raise InputError(f"{key} must be {example}; got {value!r}.")
    return kind(number)


def _convert_tuple(key: str, value: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = [item.strip(" '\"") for item in value.strip("[]() ").split(",") if item.strip()]
    items = list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]
    any_length = args[-1] is Ellipsis
    if not items or not (any_length or len(items) == len(args)):
        raise InputError(f"{key} must be a list of {'one or more' if any_length else len(args)} values; got {value!r}.")
    return tuple(convert(key, item, args[0]) for item in items)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a file of settings into dotted keys. Values stay text until `convert` knows their type."""
    if not path.is_file():
        raise InputError(f"There is no settings file at {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the 1 MB limit for a settings file.")
    try:
        root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines of the form `key: value`.")
    flat: dict[str, Any] = {}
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
