"""Keeping episodes that other code made from being mixed with, or passed off as, those of today's."""

import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.format.manifest import MANIFEST, Manifest
from data_cards.store.writer import made_with

Fault = Callable[[Mapping[str, str]], str | None]
"""From a dataset's versions, a clause on what is wrong with its episodes."""


def refuse_stale(
    root: Path, manifest: Manifest, plugins: Collection[str], fault: Fault, typed: str | None = None
) -> None:
    """Raise if ``root`` holds the dataset that ``manifest`` describes, or part of it, as other code made it.

    A dataset that records no digest of a plug-in is taken on trust, and so ``manifest`` then records none either.
    """
    generator = manifest.generator
    if (versions := made_with(root, generator)) is None:
        return
    if found := fault(versions):
        cause = f"an earlier prefkit, {found}"
    elif edited := [name for name in plugins if versions.get(name) not in (None, manifest.versions[name])]:
        cause = f"{edited[0]} before it was edited"
    else:
        for name in (name for name in dict.fromkeys(plugins) if name not in versions):
            notice(f"warning: {root} does not record the code of {name}. If that was edited since, add --overwrite.")
            del manifest.versions[name]
        return
    if generator.settings.get("online"):
        fix = f"Train again, in a new run: {generator.command}"
    else:
        again = f"{typed or generator.command} --out {shlex.quote(str(root))} --overwrite"
        fix = f"Choose another --out, or replace it, which keeps any labels from people: {again}"
    raise PrefkitError(f"{root} was {'made' if (root / MANIFEST).exists() else 'begun'} by {cause}. {fix}")
