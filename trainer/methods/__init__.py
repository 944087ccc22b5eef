"""The training methods, one to a file. A method is its settings class, which also gives its needs and its phases.

``--help`` is made from these classes, so their files import torch only inside functions.
"""

from collections.abc import Mapping
from typing import Any

from trainer.core.settings import RunSettings
from trainer.methods.improve import ImproveSettings, LoopSettings
from trainer.methods.pebble import PebbleSettings
from trainer.methods.piql import PIQLSettings
from trainer.methods.ppl import CPLSettings, OnlinePPLSettings, PPLSettings
from trainer.methods.rewards import BTMultiSettings, BTSettings, CustomRewardSettings, ReCouPLeSettings, RFPSettings
from trainer.methods.sft import SFTSettings

_REWARDS = ReCouPLeSettings, RFPSettings, BTMultiSettings, BTSettings, CustomRewardSettings
_POLICIES = ImproveSettings, LoopSettings, PPLSettings, CPLSettings, SFTSettings, PIQLSettings, PebbleSettings
METHODS: dict[str, type[RunSettings]] = {kind.method: kind for kind in (*_REWARDS, *_POLICIES)}


def method_of(name: str, settings: Mapping[str, Any]) -> type[RunSettings] | None:
    """The method of a stored run, unless it is one of a later release."""
    return OnlinePPLSettings if name == "ppl" and settings.get("online") else METHODS.get(name)
