"""The settings of each policy method."""

from typing import Literal

from pydantic import Field

from trainer.settings import RunSettings


class PolicySettings(RunSettings):
    """What all policy methods share. Each starts by cloning all the data, and trains one policy for each task."""

    steps: int = Field(1500, ge=1, description="Updates after cloning.")
    learning_rate: float = Field(1e-3, gt=0, description="Adam's first learning rate after cloning.")
    cloning_steps: int = Field(5000, ge=1, description="Updates of plain cloning.")
    hidden_size: int = Field(128, ge=1, description="The width of the two hidden layers.")
    eval_episodes: int = Field(100, ge=0, description="New starts on which success is measured; 0 skips that.")
    eval_cloning: bool = Field(True, description="Also measure the policy as it was after plain cloning.")
    shuffle_labels: bool = Field(False, description="A control: deal the labels and scores out again at random.")


class SFTSettings(PolicySettings):
    """Clone all the data, and then the preferred segments."""

    method = "sft"
    batch_size: int = Field(1024, ge=1, description="Steps in an update.")


class CPLSettings(PolicySettings):
    """Contrastive preference learning: score a segment by the policy's log-likelihood."""

    method = "cpl"
    batch_size: int = Field(32, ge=1, description="Pairs in an update.")
    alpha: float = Field(0.1, gt=0, description="The temperature α, on the scale of a squared action error.")
    lambda_loser: float = Field(0.8, ge=0, le=1, description="λ, the weight of the loser's score.")
    likelihood: Literal["gaussian", "squared"] = Field(
        "gaussian", description="log π and log b as true log-densities, or as minus the squared error."
    )


class PPLSettings(CPLSettings):
    """Policy-labeled preference learning: score a segment by its regret, given the policy that made it."""

    method = "ppl"
    policy_labels: Literal["true", "deterministic", "estimated"] | None = Field(
        None,
        description="The stored log-probs, none, or those of a clone of each behaviour policy. "
        "[default: true, or deterministic for data without log-probs]",
    )
    lookahead: int = Field(12, ge=1, description="L, the steps over which the divergence is averaged.")


class PIQLSettings(PolicySettings):
    """Fit a Bradley-Terry reward, relabel the data with it, and run implicit Q-learning."""

    method = "piql"
    steps: int = Field(12_000, ge=1, description="Updates of IQL.")
    batch_size: int = Field(256, ge=1, description="Steps in an update.")
    reward: str | None = Field(
        None, description="A reward model's run, or 'true' for the stored rewards. [default: fit one to --labels]"
    )
    reward_steps: int = Field(1500, ge=1, description="Updates of the reward that is fitted.")
    expectile: float = Field(0.7, gt=0, lt=1, description="The expectile of Q that V learns.")
    temperature: float = Field(1 / 3, gt=0, description="The temperature of the advantage weights.")
    discount: float = Field(0.99, ge=0, lt=1, description="The discount.")
