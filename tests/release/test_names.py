"""Every public name, member, parameter and field of the release. More may come; none may go or change places."""

import importlib
import inspect
from typing import Literal, get_args, get_origin

import pydantic
import pytest

PACKAGES = ("annotators", "data_cards", "datagen", "trainer")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REQUIRED, SOME_DEFAULT = "<required>", "<some default>"


def parameters(function):
    def default(parameter):
        if parameter.default is parameter.empty:
            return SOME_DEFAULT if "VAR_" in parameter.kind.name else REQUIRED
        return parameter.default if isinstance(parameter.default, str | int | float) else SOME_DEFAULT

    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(function).parameters.values()]


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def surface():
    """Each dotted name, with its parameters if it can be called, or what it takes if it is a model's field."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            is_class = inspect.isclass(thing)
            is_model = is_class and issubclass(thing, pydantic.BaseModel)
            plain = not callable(thing) or is_model or (is_class and issubclass(thing, Exception))
            found[path] = {} if plain else {"parameters": parameters(thing)}
            for base in reversed(thing.__mro__) if is_class else ():
                if base.__module__.partition(".")[0] not in PACKAGES:
                    continue
                for member in [*inspect.get_annotations(base), *vars(base)]:
                    if member in ("__call__", "__len__", "__fspath__") or not member.startswith(("_", "model_")):
                        value = getattr(thing, member, None)
                        found[f"{path}.{member}"] = (
                            {"parameters": parameters(value)} if inspect.isroutine(value) else {}
                        )
            for member, field in thing.model_fields.items() if is_model else ():
                found[f"{path}.{member}"] = {"required": field.is_required(), "choices": choices(field.annotation)}
            if is_model:
                found[path] = {"needs": [member for member, field in thing.model_fields.items() if field.is_required()]}
    return found


def broken_parameters(old, new):
    by_name = {name: (kind, default) for name, kind, default in new}
    before, after = ([name for name, kind, _ in side if kind in POSITIONAL] for side in (old, new))
    if after[: len(before)] != before:
        yield f"takes {after} by position, not {before}"
    for name, kind, default in old:
        new_kind, new_default = by_name.pop(name, (None, None))
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"no longer takes {name} as it did"
        elif default not in (REQUIRED, SOME_DEFAULT, new_default) or (new_default == REQUIRED != default):
            yield f"has lost the default of {name}"
    yield from (f"now needs {name}" for name, (_, default) in by_name.items() if default == REQUIRED)


def broken(old, new):
    if new is None:
        yield "is gone"
    elif "parameters" in old:
        yield from broken_parameters(old["parameters"], new["parameters"]) if "parameters" in new else ["is no call"]
    elif "needs" in old:
        yield from (f"now needs {name}" for name in new["needs"] if name not in old["needs"])
    elif "choices" in old:
        if "choices" not in new:
            yield "is no field"
        elif new["choices"]:
            yield from (f"no longer takes {choice}" for choice in old["choices"] if choice not in new["choices"])


def test_every_public_name_is_as_it_was(recorded):
    now = surface()
    then = recorded("names", now)
    assert len(then) == 497
    assert [f"{name} {fault}" for name, old in then.items() for fault in broken(old, now.get(name))] == []


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, more=0, *, c=None, other=0: 0, True),
        (lambda a=0, b=1, c=None: 0, True),
        (lambda a, more=0, b=1, *, c=None: 0, False),
        (lambda a, *, b=1, c=None: 0, False),
        (lambda a, b=2, *, c=None: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda a, b=1, *, c=None, more: 0, False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(changed, compatible):
    faults = list(broken_parameters(parameters(lambda a, b=1, *, c=None: 0), parameters(changed)))
    assert (not faults) == compatible
