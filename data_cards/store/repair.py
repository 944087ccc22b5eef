"""What to do about a damaged file, which depends on where its dataset came from."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_cards.base.errors import PrefkitError
from data_cards.base.hub_client import cached_hub_id
from data_cards.format.facts import remaking_command
from data_cards.format.imports import ImportSettings
from data_cards.format.manifest import Manifest

_RESTORE = "Restore the file from a copy"
_WRITERS = {"custom": "write_dataset", "episodes": "import_episodes"}


def repair_advice(root: Path, manifest: Manifest, path: str) -> str:
    """One sentence, which ends in a command where there is one."""
    generator, out = manifest.generator, shlex.quote(str(root))
    if hub_id := cached_hub_id(root):
        name, _, commit = hub_id.partition("@")
        words = ["hf", "download", name, path, "--repo-type", "dataset", "--revision", commit, "--force-download"]
        return f"Fetch it again: {shlex.join(words)}"
    if path.startswith("assets/card-"):
        return f"Draw it again: pref-gen card {out}"
    if function := _WRITERS.get(generator.name):
        return f"{_RESTORE}, or call {function} again with overwrite=True."
    with suppress(LookupError, TypeError, ValueError, PrefkitError):  # The manifest may be anyone's.
        if generator.name == "import":
            commands = [_import_command(record, out) for record in generator.settings["imports"]]
            again = " && ".join([f"{commands[0]} --overwrite", *commands[1:]])
            return f"{_RESTORE}; or, in the folder of the original files, import them again: {again}"
        if (words := shlex.split(remaking_command(generator) or ""))[:2] == ["pref-gen", generator.name]:
            return f"{_RESTORE}, or generate the dataset again: {shlex.join(words)} --out {out} --overwrite"
    return f"{_RESTORE}."


def _import_command(record: dict[str, Any], out: str) -> str:
    settings = ImportSettings(**{name: record[name] for name in ImportSettings.model_fields if name in record})
    return settings.command(f"pref-gen import {shlex.quote(str(record['file']))} --out {out}")
