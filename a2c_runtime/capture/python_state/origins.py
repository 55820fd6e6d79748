"""Whose code a frame runs, which decides how closely it is followed."""

import os
import sys
from functools import cache, lru_cache
from types import FrameType
from typing import Literal

import numpy as np
import torch

# "library" is trusted to keep no state of its own. "system" is not, but is no more the user's than that.
Origin = Literal["recorder", "library", "system", "user"]

_CAPTURE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RUNTIME = os.path.dirname(os.path.dirname(_CAPTURE)) + os.sep
_STANDARD, _TORCH, _NUMPY = (os.path.dirname(str(module.__file__)) + os.sep for module in (os, torch, np))
_TRUSTED_STANDARD = set(
    "_collections_abc _py_warnings _weakrefset abc annotationlib collections contextlib copy copyreg dataclasses enum "
    "functools importlib inspect numbers re reprlib types typing warnings weakref".split()
)
_UNTRUSTED_TORCH = tuple(
    _TORCH + path.replace("/", os.sep) for path in ("distributed/", "utils/data/", "utils/tensorb")
)


@cache
def origin_of_file(path: str) -> Origin:
    if path.startswith((_CAPTURE, _RUNTIME + os.path.join("base", "trees.py"))):
        return "recorder"
    if path.startswith((_TORCH, _NUMPY)):
        return "system" if path.startswith(_UNTRUSTED_TORCH) else "library"
    if os.path.basename(path) == "typing_extensions.py":
        return "library"
    if path.startswith(("<frozen ", _STANDARD)) and "-packages" not in path:
        package = path.removeprefix("<frozen ").removeprefix(_STANDARD).rstrip(">").split(os.sep)[0].split(".")[0]
        return "library" if package in _TRUSTED_STANDARD else "system"
    return "user"


def origin_of(frame: FrameType) -> Origin:
    path = frame.f_code.co_filename
    if path == "<string>":  # a generated method belongs to the module of its class
        if "_tuple_new" in frame.f_globals:
            return "library"
        path = frame.f_globals.get("__file__") or path
    return origin_of_file(path)


@lru_cache(maxsize=1024)
def origin_of_class(cls: type) -> Origin:
    module = sys.modules.get(getattr(cls, "__module__", ""))
    return origin_of_file(getattr(module, "__dict__", {}).get("__file__") or "")


def is_standard(cls: type) -> bool:
    """Of the trusted part of the standard library, which nobody patches."""
    return origin_of_class(cls) == "library" and cls.__module__.partition(".")[0] in sys.stdlib_module_names


def line_of(frame: FrameType | None) -> str:
    """The innermost line of the user's at or above `frame`."""
    fallback = ""
    while frame:
        path = frame.f_code.co_filename
        if origin_of(frame) == "user":
            line = f"{os.path.basename(path)}:{frame.f_lineno}"
            if not path.startswith((_RUNTIME, "<string>")):
                return line
            fallback = fallback or line
        frame = frame.f_back
    return fallback or "an unknown line"


def user_line() -> str:
    """Where the user's code now is, as "file.py:12"."""
    return line_of(sys._getframe(1))
