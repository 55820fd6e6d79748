"""How a wrapper is written: `module:Name`, or `module:Name(arguments)` with Python literals for arguments."""

import ast
import functools
import sys
from collections.abc import Callable
from typing import Any

from a2c_runtime.errors import UserError

Wrapper = str | Callable[..., Any]


def read_wrapper(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """The name to import, and the arguments that follow the env. Nothing in the text is run."""
    name, bracket, rest = text.partition("(")
    if not bracket:
        return text, [], {}
    try:
        call = ast.parse(f"wrapper({rest}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and all(k.arg for k in call.keywords)):
            raise ValueError
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        return name.strip(), list(map(ast.literal_eval, call.args)), keywords
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise UserError(
            f"--wrappers cannot read {text!r}: write it as \"module:Name(4, size=(2, 3), mode='fast', on=True)\""
        ) from None


def split_wrappers(words: list[str]) -> list[str]:
    """Commas and spaces part one wrapper from the next, except among a wrapper's arguments."""
    found, depth, quote = [""], 0, ""
    for character in " ".join(words):
        if quote:
            quote = "" if character == quote else quote
        elif depth and character in "'\"":
            quote = character
        elif character in "()":
            depth += 1 if character == "(" else -1
        elif not depth and character in ", []":
            found.append("")
            continue
        found[-1] += character
    return list(filter(None, found))


def as_wrapper(value: Any) -> Wrapper:
    """As text if text can say the same, so that config.json and a command line can hold it."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and len(value) == 1:  # {"module:Name": {"size": 4}}, as the RL Zoo's files have it
        ((name, keywords),) = value.items()
        if isinstance(name, str) and isinstance(keywords, dict) and (text := _call_text(name, keywords)):
            return text
    if not callable(value):
        raise UserError(f"--wrappers takes module:Name, or from Python a class or function, and not {value!r}")
    is_partial = type(value) is functools.partial and not value.args
    function, keywords = (value.func, value.keywords) if is_partial else (value, {})
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not function:
        return value
    return _call_text(f"{module}:{name}", keywords) or value


def _call_text(name: str, keywords: dict[str, Any]) -> str | None:
    if not all(map(_is_literal, keywords.values())):
        return None
    return f"{name}({', '.join(f'{key}={item!r}' for key, item in keywords.items())})" if keywords else name


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_literal, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and value - value == 0)
