"""Loading a user's own function, named on the command line as ``module:callable``."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data_cards.errors import PrefkitError


def load_callable(reference: str) -> Callable[..., Any]:
    """Import ``module`` from the installed packages or the current folder, and return its ``callable``."""
    module, _, attribute = reference.partition(":")
    if not (module and attribute):
        raise PrefkitError(f"{reference!r} should be module:callable, such as my_module:my_function.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found: Any = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise PrefkitError(
            f"Cannot load {reference}: {type(error).__name__}: {error}. "
            "The module must be installed or in the current folder, and is named without '.py'."
        ) from None
    if not callable(found):
        raise PrefkitError(f"{reference} is a {type(found).__name__}, which cannot be called. Name a function.")
    return found
