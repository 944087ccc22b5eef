"""Loading a user's own function, named on the command line as ``module:callable``."""

import ast
import functools
import hashlib
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from data_cards.errors import PrefkitError

_OWN_PACKAGES = ("annotators", "data_cards", "datagen", "trainer")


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


def code_digest(reference: str) -> str:
    """A hash of the code behind ``module:callable``, which tells whether it was edited.

    It covers the module and the user's other modules that it imports, however indirectly. It leaves out comments and
    layout, installed libraries, and any files that the code reads.
    """
    load_callable(reference)
    return module_digest(reference.partition(":")[0])


def module_digest(name: str) -> str:
    """As :func:`code_digest`, for an imported module."""
    if not (file := _source(name)):
        return ""
    root = file.parents[name.count(".") + (file.stem == "__init__")]
    # Among installed packages, only the module's own package is the user's.
    only = name.partition(".")[0] if root.name in ("site-packages", "dist-packages") else None
    trees: dict[Path, str] = {}
    waiting = [file]
    while waiting:
        if (file := waiting.pop()) not in trees:
            tree = ast.parse(file.read_bytes())
            trees[file] = ast.unparse(tree)
            for parts in _imports(tree, file.relative_to(root).parts[:-1]):
                if parts[0] not in _OWN_PACKAGES and only in (None, parts[0]):
                    path = root.joinpath(*parts)
                    waiting += filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))
    return hashlib.sha256("\0".join(trees[file] for file in sorted(trees)).encode()).hexdigest()[:16]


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
