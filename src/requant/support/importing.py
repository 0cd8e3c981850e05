"""Find a function of the user's."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from requant.support.errors import InputError


def imported(name: str, role: str) -> Callable[..., Any]:
    """`module:function`, as `python -m` would find it: a console script does not look in the working folder."""
    module, _, attribute = name.partition(":")
    sys.path.insert(0, here := str(Path.cwd()))
    try:
        function: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # whatever the user's module raises
        remedy = "give `module:function`, with module.py in the working folder or installed"
        raise InputError(f"cannot import the {role} `{name}`: {type(error).__name__}: {error}", remedy) from error
    finally:
        sys.path.remove(here)
    return function
