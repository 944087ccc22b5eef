"""The one registry of training methods. Importing it loads no torch, so that ``--help`` is quick.

A method is its settings, which say what it needs of a dataset, and one object that gives its phases.
"""

import pkgutil
from dataclasses import dataclass
from typing import Any, Literal

from trainer.core.settings import RunSettings
from trainer.policies.settings import CPLSettings, PebbleSettings, PIQLSettings, PPLSettings, SFTSettings
from trainer.rewards.settings import BTMultiSettings, BTSettings, CustomRewardSettings, ReCouPLeSettings, RFPSettings


@dataclass(frozen=True)
class Method:
    settings: type[RunSettings]
    family: Literal["reward", "policy", "online"]
    source: str
    """As ``module:name``. For a reward, a function from settings to a loss; for a policy, a ``Learner``; and for an
    online method, a function that trains from settings, a folder and a device."""
    paper: str | None = None

    def load(self) -> Any:
        return pkgutil.resolve_name(self.source)


_RECOUPLE = "Hwang, Korkmaz, Seita and Bıyık, ReCouPLe, ICLR 2026."
_PPL = "Cho et al., *Policy-labeled Preference Learning: Is Preference Enough for RLHF?*, ICML 2025."
_CPL = "Hejna et al., CPL, ICLR 2024."

METHODS = {
    method.settings.method: method
    for method in (
        Method(ReCouPLeSettings, "reward", "trainer.rewards.objectives:recouple", _RECOUPLE),
        Method(RFPSettings, "reward", "trainer.rewards.objectives:rfp"),
        Method(BTMultiSettings, "reward", "trainer.rewards.objectives:bradley_terry"),
        Method(BTSettings, "reward", "trainer.rewards.objectives:bradley_terry"),
        Method(CustomRewardSettings, "reward", "trainer.rewards.objectives:custom"),
        Method(PPLSettings, "policy", "trainer.policies.contrastive:ContrastiveLearner", _PPL),
        Method(CPLSettings, "policy", "trainer.policies.contrastive:ContrastiveLearner", _CPL),
        Method(SFTSettings, "policy", "trainer.policies.sft:SFTLearner"),
        Method(PIQLSettings, "policy", "trainer.policies.iql:IQLLearner"),
        Method(PebbleSettings, "online", "trainer.online.pebble:train_pebble"),
    )
}
_ONLINE_PPL = Method(PPLSettings, "online", "trainer.online.ppl:train_online_ppl", _PPL)


def method_of(settings: RunSettings) -> Method:
    if isinstance(settings, PPLSettings) and settings.online:
        return _ONLINE_PPL
    for kind in type(settings).__mro__:
        if method := METHODS.get(getattr(kind, "method", "")):
            return method
    raise TypeError(f"{type(settings).__name__} is not the settings of a training method")
