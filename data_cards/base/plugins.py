"""Loading a user's own function, named on the command line as ``module:callable``."""

import atexit
import functools
import gc
import hashlib
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from data_cards.base.errors import PrefkitError

_LOADED: dict[str, tuple[object, bytes]] = {}
"""Each module's spec, which a reload replaces, and its file as it was first read under that spec."""


def load_callable(reference: str) -> Callable[..., Any]:
    """Import ``module`` from the installed packages or the current folder, and return its ``callable``."""
    module, _, attribute = reference.partition(":")
    if not (module and attribute):
        raise PrefkitError(f"{reference!r} should be module:callable, such as my_module:my_function.")
    found = import_module(module, reference, attribute.split("."))
    if not callable(found):
        raise PrefkitError(f"{reference} is a {type(found).__name__}, which cannot be called. Name a function.")
    return found


def import_module(module: str, reference: str, attributes: Sequence[str] = ()) -> Any:
    """The module that ``reference`` names, or what ``attributes`` lead to in it."""
    atexit.unregister(gc.freeze)  # The module may leave a file open, which only the collector then flushes.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return functools.reduce(getattr, attributes, importlib.import_module(module))
    except Exception as error:
        raise PrefkitError(
            f"Cannot load {reference}: {type(error).__name__}: {error}. "
            "The module must be installed or in the current folder, and is named without '.py'."
        ) from None


def construct(kind: Any, what: str, arguments: Mapping[str, Any] | None = None) -> Any:
    """An object of a user's class, or a message that names why there is none."""
    try:
        return kind(**arguments or {})
    except Exception as error:
        raise PrefkitError(f"The {what} cannot be made: {type(error).__name__}: {error}") from None


def callable_name(function: Callable[..., Any]) -> str:
    """``module:qualified.name``. That of a lambda, a closure or an object cannot be loaded again."""
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def code_digest(reference: str, *, runs_here: bool = False) -> str:
    """The SHA-256 of the file of ``module:callable``, which tells whether it was edited.

    Where the module only imports the callable, the file that defines it counts too. No other import does.
    """
    home = callable_name(load_callable(reference)).partition(":")[0]
    return module_digest(reference.partition(":")[0], home, runs_here=runs_here)


def module_digest(*names: str, runs_here: bool = False) -> str:
    """The SHA-256 of imported modules' files, or ``""`` if they have none, as in a notebook.

    Code that ``runs_here`` must be as it was when it was loaded, or the digest would describe other code.
    """
    sources = []
    for name in dict.fromkeys(names):
        module = sys.modules.get(name)
        file = Path(getattr(module, "__file__", None) or "")
        if module is None or not file.is_file():
            continue
        sources.append(file.read_bytes())
        if module.__spec__ is None or name not in _LOADED or _LOADED[name][0] is not module.__spec__:
            _LOADED[name] = module.__spec__, sources[-1]
        if runs_here and _LOADED[name][1] != sources[-1]:
            raise PrefkitError(f"{name} has changed since this process loaded it. Reload it, or start Python again.")
    return hashlib.sha256(b"".join(sources)).hexdigest() if sources else ""
