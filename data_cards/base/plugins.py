"""Loading a user's own function, named on the command line as ``module:callable``."""

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from data_cards.base.errors import PrefkitError

_OWN_PACKAGES = ("annotators", "data_cards", "datagen", "trainer")
_LOADED: dict[str, tuple[object, str]] = {}
"""Each module's spec, which a reload replaces, and the first digest that was taken under it."""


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
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return functools.reduce(getattr, attributes, importlib.import_module(module))
    except Exception as error:
        raise PrefkitError(
            f"Cannot load {reference}: {type(error).__name__}: {error}. "
            "The module must be installed or in the current folder, and is named without '.py'."
        ) from None


def require_whole(kind: Any, what: str) -> None:
    """Refuse a class that lacks a part of its seam. ``what`` names it, as in ``teacher my:Judge``."""
    if inspect.isabstract(kind):
        raise PrefkitError(f"The {what} lacks {' and '.join(sorted(kind.__abstractmethods__))}. Add that.")


def construct(kind: Any, what: str, arguments: Mapping[str, Any] | None = None) -> Any:
    """An object of a user's class, or a message that names why there is none."""
    require_whole(kind, what)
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
    """A hash of the code behind ``module:callable``, which tells whether it was edited.

    It covers the module and the user's other modules that it imports, however indirectly. It leaves out comments and
    layout, installed libraries, and any files that the code reads.
    """
    load_callable(reference)
    return module_digest(reference.partition(":")[0], runs_here=runs_here)


def module_digest(name: str, *, runs_here: bool = False) -> str:
    """As :func:`code_digest`, for an imported module. One that ``runs_here`` must be as it was when it was loaded."""
    if not (file := _source(name)):
        return ""
    trees: dict[Path, str] = {}
    waiting = [(file, file.parents[name.count(".") + (file.stem == "__init__")])]
    while waiting:
        file, root = waiting.pop()
        if file not in trees:
            tree = _parsed(file)
            trees[file] = ast.unparse(tree)
            for parts in _imports(tree, file.relative_to(root).parts[:-1]):
                # Among installed packages, only the module's own package is the user's.
                if home := root if parts[0] == file.relative_to(root).parts[0] else _users_root(parts[0], root):
                    path = home.joinpath(*parts)
                    waiting += [(f, home) for f in (path.with_suffix(".py"), path / "__init__.py") if f.is_file()]
    digest = hashlib.sha256("\0".join(sorted(trees.values())).encode()).hexdigest()[:16]
    module = sys.modules[name]
    if _LOADED.get(name, (None,))[0] is not module.__spec__ or module.__spec__ is None:
        _LOADED[name] = module.__spec__, digest
    if runs_here and _LOADED[name][1] != digest:
        raise PrefkitError(f"{name} has changed since this process loaded it. Reload it, or start Python again.")
    return digest


def _parsed(file: Path) -> ast.AST:
    content = file.read_bytes()
    try:
        return ast.parse(content)
    except (SyntaxError, ValueError):  # It may be one whose import is never reached.
        return ast.Constant(content)


def _users_root(package: str, beside: Path) -> Path | None:
    """The folder from which ``package`` is imported, unless it is a part of Python, of prefkit or of a library."""
    if package in _OWN_PACKAGES or package in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        spec = None
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    root = Path(places[0]).parent if places and places[0] else beside
    return None if {"site-packages", "dist-packages"} & set(root.parts) else root


def _source(name: str) -> Path | None:
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    return file if file.suffix == ".py" and file.is_file() else None


def _imports(tree: ast.AST, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Every dotted name that an import in ``tree`` may load, and each package above it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base: list[str] = []
            if isinstance(node, ast.ImportFrom):
                base = [*package[: len(package) + 1 - node.level]] if node.level else []
                base += node.module.split(".") if node.module else []
            for alias in node.names:
                parts = base + alias.name.split(".")
                yield from (parts[:end] for end in range(1, len(parts) + 1))
