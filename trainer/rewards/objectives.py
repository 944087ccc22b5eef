"""Each reward method's loss, with the weights that its settings give."""

from functools import partial
from typing import Any

from data_cards.base.errors import PrefkitError
from trainer.rewards import losses
from trainer.rewards.losses import RewardLoss, load_loss
from trainer.rewards.settings import CustomRewardSettings, ReCouPLeSettings, RewardSettings, RFPSettings


def bradley_terry(settings: RewardSettings) -> RewardLoss:
    return losses.bt


def rfp(settings: RFPSettings) -> RewardLoss:
    return partial(losses.rfp, lambda_reason=settings.lambda_reason)


def recouple(settings: ReCouPLeSettings) -> RewardLoss:
    weights = settings.model_dump(include={"alpha", "lambda_constraint", "lambda_ratio"})
    if settings.variant == "ec":
        return partial(losses.recouple_ec, **weights)
    return partial(losses.recouple_ic, **weights, printed=settings.printed_ic)


def custom(settings: CustomRewardSettings) -> RewardLoss:
    if settings.loss is None:
        raise PrefkitError("--loss is required. Name your function as module:callable.")
    return load_loss(settings.loss)


def loss_of(settings: Any) -> RewardLoss:
    return {"rfp": rfp, "recouple": recouple, "custom": custom}.get(settings.method, bradley_terry)(settings)
