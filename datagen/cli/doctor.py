"""``pref-gen doctor``."""

from dataclasses import asdict

import datagen
from data_cards.base.commands import JsonFlag
from data_cards.base.console import print_json
from data_cards.base.errors import PrefkitError


def doctor(json: JsonFlag = False) -> None:
    """Check NumPy, ManiSkill, Vulkan, OpenGL, CUDA and the language model, and print each fix."""
    findings = datagen.diagnose()
    if json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            print(f"{finding.status:<8} {finding.name:<15} {finding.detail}")
    if broken := [finding.name for finding in findings if finding.status == "problem"]:
        raise PrefkitError(f"These need the fix shown above: {', '.join(broken)}.")
