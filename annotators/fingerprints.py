"""Telling whether a Python callable is still the one that gave some answers."""

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from data_cards.base.plugins import callable_name, module_digest

_ASSIGNMENTS = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")


def loadable(function: Callable[..., Any]) -> bool:
    """Whether another process gets this very function from its name."""
    module, _, name = callable_name(function).partition(":")
    return module != "__main__" and getattr(sys.modules.get(module), name, None) is function


def callable_digest(function: Callable[..., Any]) -> str:
    """A hash of the code, and of the numbers, strings, arrays and functions that it was made with.

    Whatever may change as it runs, such as a counter, a list or a client, is left out.
    """
    module = module_digest(callable_name(function).partition(":")[0], runs_here=True)
    if module and loadable(function):
        return module
    return hashlib.sha256("\0".join([module, *_parts(function, set())]).encode()).hexdigest()[:16]


def _parts(value: object, seen: set[int]) -> Iterator[str]:
    if value is None or isinstance(value, Number | str | bytes | PurePath):
        yield repr(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, tuple):
        yield from (part for item in value for part in _parts(item, seen))
    elif isinstance(value, CodeType):
        yield from _parts((value.co_code, value.co_names, value.co_consts), seen)
    elif callable(value) and not isinstance(value, type) and id(value) not in seen:
        seen.add(id(value))
        yield from _parts(_made_of(value), seen)


def _made_of(function: Callable[..., Any]) -> tuple[object, ...]:
    if isinstance(function, functools.partial):
        return function.func, function.args, *function.keywords.items()
    if isinstance(function, FunctionType):
        used = inspect.getclosurevars(function)
        # A notebook has no file whose digest would cover the globals.
        own = {} if "__file__" in function.__globals__ else used.globals
        values = _unassigned({**own, **used.nonlocals}, [function])
        return function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).items(), *values
    owner, call = (function.__self__, function.__func__) if isinstance(function, MethodType) else (function, None)
    kinds = [kind for kind in type(owner).__mro__ if kind.__module__ == type(owner).__module__]
    members = {name: member for kind in reversed(kinds) for name, member in vars(kind).items()}
    methods = {name: method for name, method in members.items() if isinstance(method, FunctionType)}
    shared = {name: member for name, member in members.items() if name not in methods and not name.startswith("__")}
    running = [method for name, method in methods.items() if not name.endswith("init__")]
    return call, *running, *_unassigned({**shared, **getattr(owner, "__dict__", {})}, running)


def _unassigned(values: Mapping[str, object], functions: Iterable[FunctionType]) -> list[tuple[str, object]]:
    """The named values that none of ``functions`` assigns to."""
    assigned = {i.argval for f in functions for i in dis.get_instructions(f) if i.opname in _ASSIGNMENTS}
    return [(name, values[name]) for name in sorted(values.keys() - assigned)]
