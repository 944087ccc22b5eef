"""The training methods, one to a file. A method is its settings class, which also gives its needs and its phases.

``--help`` is made from these classes, so their files import torch only inside functions.
"""

from trainer.core.settings import RunSettings
from trainer.policies.settings import CPLSettings, PebbleSettings, PIQLSettings, PPLSettings, SFTSettings
from trainer.rewards.settings import BTMultiSettings, BTSettings, CustomRewardSettings, ReCouPLeSettings, RFPSettings

_REWARDS = ReCouPLeSettings, RFPSettings, BTMultiSettings, BTSettings, CustomRewardSettings
_POLICIES = PPLSettings, CPLSettings, SFTSettings, PIQLSettings, PebbleSettings
METHODS: dict[str, type[RunSettings]] = {kind.method: kind for kind in (*_REWARDS, *_POLICIES)}
