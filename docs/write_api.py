"""Writes docs/api.md from the docstrings of what each package's ``__init__.pyi`` lists.

python docs/write_api.py
"""

import ast
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("data_cards", "annotators", "datagen", "trainer")
INTRODUCTION = """# Python API

Made from the docstrings by `python docs/write_api.py`. A user's mistake raises `data_cards.PrefkitError`.
The fields of a class of settings are its command's flags, which `--help` describes, with `_` in place of `-`.
"""


def reference() -> str:
    return "\n".join([INTRODUCTION, *(f"{part}\n" for package in PACKAGES for part in _package(package) if part)])


def _package(package: str) -> Iterator[str]:
    yield f"## {package}"
    yield _text(_parse(ROOT / package / "__init__.py"))
    imports = _imports(_parse(ROOT / package / "__init__.pyi"))
    for name, module in sorted((alias.name, node.module or "") for node in imports for alias in node.names):
        yield f"### `{package}.{name}`"
        node = _definition(f"{package}.{module}", name) if module else _parse(ROOT / package / f"{name}.py")
        if isinstance(node, ast.Module):
            taken = ((each.module, alias.name) for each in _imports(node) for alias in each.names)
            functions = [_definition(*each) for each in taken]
            yield from (_text(node), "\n".join(_item(_signature(each), _text(each)) for each in functions))
        elif isinstance(node, ast.FunctionDef):
            yield from (f"`{_signature(node)}`", _text(node))
        elif isinstance(node, ast.ClassDef):
            bases = ", ".join(f"`{base}`" for base in map(ast.unparse, node.bases) if base[0] != "_")
            yield from (bases and f"Extends {bases}.", _text(node))
            yield "" if name.endswith("Settings") else "\n".join(_members(node))


def _imports(module: ast.Module) -> list[ast.ImportFrom]:
    return [node for node in module.body if isinstance(node, ast.ImportFrom)]


def _definition(module: str, name: str) -> ast.stmt:
    body = _parse(ROOT / f"{module.replace('.', '/')}.py").body
    definition = next(node for node in body if getattr(node, "name", None) == name)
    for arguments in (node for node in ast.walk(definition) if isinstance(node, ast.arguments)):
        for default in (*arguments.defaults, *arguments.kw_defaults):
            if isinstance(default, ast.Name) and default.id.isupper():  # A constant that the reader cannot look up.
                default.id = repr(getattr(import_module(module), default.id))
    return definition


def _members(kind: ast.ClassDef) -> Iterator[str]:
    for node, after in pairwise([*kind.body, None]):
        if isinstance(node, ast.AnnAssign) and not ast.unparse(node.target).startswith("_"):
            said = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant) and after.value.value
            yield _item(f"{ast.unparse(node.target)}: {ast.unparse(node.annotation)}", _markdown(str(said or "")))
        elif isinstance(node, ast.FunctionDef) and not re.match(r"_(?!_init__|_call__|_getitem__)", node.name):
            is_property = any(ast.unparse(each).endswith("property") for each in node.decorator_list)
            head = f"{node.name}: {ast.unparse(node.returns)}" if is_property and node.returns else _signature(node)
            yield _item(head.replace("__init__", kind.name).removesuffix(" -> None"), _text(node))


def _item(head: str, text: str) -> str:
    return " ".join([f"- `{head}`", *text.split()])


def _signature(node: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    return f"{node.name}({arguments})" + (f" -> {ast.unparse(node.returns)}" if node.returns else "")


def _parse(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))


def _text(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> str:
    return _markdown(ast.get_docstring(node) or "")


def _markdown(docstring: str) -> str:
    return re.sub(r":\w+:`", "`", inspect.cleandoc(docstring)).replace("``", "`")


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(reference(), encoding="utf-8")
