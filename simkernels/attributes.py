"""Tells a misspelt or foreign setting from an attribute that has a right to be on an object."""

import difflib
import sys
from collections.abc import Collection
from types import FrameType

import torch

# torch's manual has users assign these on any module.
_OF_ANY_MODULE = ("training", "qconfig")


def is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == __package__


def is_stray(owner: object, name: str, familiar: Collection[str]) -> bool:
    """Whether nothing would read `name`, which `owner.__setattr__` got and which is no setting.

    A user's subclass may read any name, so there only those close to a `familiar` one are stray.
    """
    if name.startswith("_") or name in _OF_ANY_MODULE or _is_declared(owner, name):
        return False
    if torch.compiler.is_dynamo_compiling():  # which has no frames to look at
        return is_ours(type(owner))
    if _is_set_by_itself_or_a_library(owner):
        return False
    return is_ours(type(owner)) or bool(difflib.get_close_matches(name, familiar, cutoff=0.65))


def _is_declared(owner: object, name: str) -> bool:
    if not is_ours(type(owner)):
        return hasattr(owner, name)
    if hasattr(type(owner), name):
        # A method may be wrapped, but a constant of the class is not a setting.
        return callable(getattr(type(owner), name))
    return hasattr(owner, name)


def _is_set_by_itself_or_a_library(owner: object) -> bool:
    """Libraries mark the modules of a model with names of their own, which no list could hold."""
    frame: FrameType = sys._getframe(2)
    # Wrappers such as torch.compile's and Fabric's pass a user's assignment on.
    while frame.f_back and frame.f_code.co_name in ("__setattr__", "refuse_stray"):
        frame = frame.f_back
    code = frame.f_code
    if "site-packages" in code.co_filename or "dist-packages" in code.co_filename:
        return True
    is_method = code.co_argcount > 0 and code.co_varnames[0] == "self"
    return is_method and frame.f_locals.get("self") is owner
