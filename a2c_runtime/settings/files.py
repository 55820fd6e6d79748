"""Read JSON and YAML files of settings, refusing a name that is set twice."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from a2c_runtime.errors import UserError

EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


def read_mapping(path: Path) -> dict[str, Any]:
    """YAML if the file's name says so, and otherwise JSON."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return read_json(path)
    if not isinstance(content := read_yaml(path), dict):
        raise UserError(f"{path} must hold settings, one `name: value` a line")
    return content


def read_json(path: Path) -> dict[str, Any]:
    return json_object(_read_bytes(path), str(path))


def json_object(text: str | bytes, source: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats([name for name, _ in pairs], source)
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{source} must hold one JSON object of settings")
    return content


def read_yaml(path: Path) -> Any:
    """Numbers are read as in YAML 1.2. PyYAML's own rules take 1e-4 for text, 010 for 8 and 1:30 for 90."""
    import yaml

    def number(loader: Any, node: Any) -> Any:
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(node.value)
        return node.value if ":" in node.value else yaml.SafeLoader.yaml_constructors[node.tag](loader, node)

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _refuse_repeats([key.value for key, _ in node.value], str(path))
            return super().construct_mapping(node, deep)

    tag = "tag:yaml.org,2002:"
    Loader.add_implicit_resolver(f"{tag}float", EXPONENT, list("-+.0123456789"))
    Loader.add_constructor(f"{tag}int", number)
    Loader.add_constructor(f"{tag}float", number)
    Loader.add_constructor(f"{tag}timestamp", lambda _, node: node.value)  # a run may be named after its date
    try:
        return yaml.load(_read_bytes(path), Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UserError(f"{path} is not valid YAML: {reason}") from error


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def _refuse_repeats(names: list[Any], source: str) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{source} sets {repeated[0]} twice")
