"""Keeping episodes that other code made from being mixed with, or passed off as, those of today's."""

import shlex
from collections.abc import Collection, Iterable
from pathlib import Path

from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.format1 import RESET_VERSION, stale_tasks
from data_cards.manifest import MANIFEST, Manifest
from data_cards.plugins import code_digest
from data_cards.writer import made_with


def code_versions(tasks: Iterable[str], policies: Iterable[str] = ()) -> dict[str, str]:
    """What the episodes depend on beside settings and packages, for a manifest's ``versions``."""
    reset = {RESET_VERSION: "2"} if stale_tasks(tasks, {}) else {}
    return reset | {reference: code_digest(reference) for reference in policies}


def refuse_stale(root: Path, manifest: Manifest, tasks: Iterable[str], policies: Collection[str] = ()) -> None:
    """Raise if ``root`` holds the dataset that ``manifest`` describes, or part of it, as other code made it.

    A dataset that records no digest of a policy is taken on trust, and so ``manifest`` then records none either.
    """
    generator = manifest.generator
    if (versions := made_with(root, generator)) is None:
        return
    if stale := stale_tasks(tasks, versions):
        cause = f"an earlier prefkit, whose first observations of {', '.join(stale)} are wrong"
    elif edited := [name for name in policies if versions.get(name) not in (None, manifest.versions[name])]:
        cause = f"{edited[0]} before its code was edited"
    else:
        for name in (name for name in dict.fromkeys(policies) if name not in versions):
            notice(f"warning: {root} does not record the code of {name}. If that was edited since, add --overwrite.")
            del manifest.versions[name]
        return
    if generator.settings.get("online"):
        fix = f"Train again, in a new run: {generator.command}"
    else:
        again = f"{generator.command} --out {shlex.quote(str(root))} --overwrite"
        fix = f"Choose another --out, or replace it, which keeps any labels from people: {again}"
    raise PrefkitError(f"{root} was {'made' if (root / MANIFEST).exists() else 'begun'} by {cause}. {fix}")
