"""The settings of ``pref-gen simulate`` and ``pref-gen gym``."""

import shlex
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from annotators.settings import ReasonSettings
from data_cards.base import limits
from data_cards.base.files import parse_json
from data_cards.base.settings import Seed, Settings, TaskNames, flag

RANDOM, SB3 = "random", "sb3:"


class SimulateSettings(Settings):
    """What to generate in a simulator of your own. Counts are per task."""

    simulator: str = Field(description="A subclass of datagen.Simulator, as module:Class.")
    tasks: TaskNames | None = Field(None, description="Tasks, separated by commas. [default: all]")
    policy: list[str] = Field(
        default_factory=list,
        description=f"Your own policy as module:callable, or {RANDOM}. Repeatable. [default: {RANDOM}]",
    )
    episodes: int = Field(200, ge=2, le=limits.EPISODES, description="Training episodes.")
    eval_episodes: int = Field(50, ge=2, le=limits.EPISODES, description="Validation episodes.")
    pairs: int = Field(2000, ge=1, le=limits.PAIRS, description="Training pairs.")
    eval_pairs: int = Field(200, ge=1, le=limits.PAIRS, description="Validation pairs.")
    segment_length: int = Field(32, ge=1, le=limits.EPISODES, description="Steps in a segment.")
    obs: Literal["state", "rgb"] = Field("state", description="With rgb, each episode also has a video of each view.")
    image_size: int = Field(128, ge=16, le=limits.IMAGE_SIZE, description="The longest side of a video's frames.")
    seed: Seed = Field(0, description="The same seed gives the same dataset.")

    @model_validator(mode="after")
    def _is_a_users_own(self) -> Self:
        if ":" not in self.simulator:
            raise ValueError(f"--simulator should be module:Class, not {self.simulator!r}.")
        if self.obs == "state" and self.changed(["image_size"]):
            raise ValueError("--image-size has no effect without --obs rgb. Leave it out.")
        return self


class GymSettings(ReasonSettings):
    """What to generate in a Gymnasium environment."""

    without_flags = ("env_id",)

    env_id: str = Field(min_length=1, description="A registered id, or module:Env-v0 to import that module first.")
    env_kwargs: str = Field("{}", description="Arguments for gymnasium.make, as a JSON object.")
    policy: list[str] = Field(
        default_factory=list,
        description=f"{SB3}FILE.zip, then ,STATS.pkl for its VecNormalize statistics or ,none; your own as "
        f"module:callable; or {RANDOM}. Repeatable, and they take turns. [default: {RANDOM}]",
    )
    instruction: str | None = Field(None, description="The task, as a sentence. [default: do well in ENV_ID]")
    episodes: int = Field(200, ge=2, le=limits.EPISODES, description="Training episodes.")
    eval_episodes: int = Field(50, ge=2, le=limits.EPISODES, description="Validation episodes.")
    pairs: int = Field(2000, ge=1, le=limits.PAIRS, description="Training pairs.")
    eval_pairs: int = Field(200, ge=1, le=limits.PAIRS, description="Validation pairs.")
    segment_length: int = Field(
        32, ge=1, le=limits.EPISODES, description="Steps in a segment. One that ends in a termination may have fewer."
    )
    episode_length: int | None = Field(
        None,
        ge=1,
        le=limits.EPISODES,
        description="The most steps in an episode. [default: the environment's own limit, or 1000]",
    )
    obs: Literal["state", "rgb"] = Field("state", description="With rgb, each episode also has a video.")
    image_size: int = Field(128, ge=16, le=limits.IMAGE_SIZE, description="The longest side of a video's frames.")
    seed: Seed = Field(0, description="The same seed gives the same dataset.")

    @field_validator("env_kwargs")
    @classmethod
    def _is_an_object(cls, text: str) -> str:
        try:
            is_object = isinstance(parse_json(text), dict)
        except ValueError:
            is_object = False
        if not is_object:
            raise ValueError("""should be a JSON object, such as '{"g": 9.8}'""")
        return text

    @model_validator(mode="after")
    def _flags_have_an_effect(self) -> Self:
        if self.obs == "state" and self.changed(["image_size"]):
            raise ValueError("--image-size has no effect without --obs rgb. Leave it out.")
        if taken := {"render_mode", "max_episode_steps", "id"} & self.arguments.keys():
            raise ValueError(f"prefkit sets {min(taken)} itself. Take it out of --env-kwargs.")
        if self.episode_length and self.segment_length > self.episode_length:
            raise ValueError("--segment-length is longer than an episode. Lower it, or raise --episode-length.")
        return self

    @property
    def arguments(self) -> dict[str, Any]:
        return parse_json(self.env_kwargs)

    def command(self, program: str) -> str:
        word = shlex.quote(self.env_id)
        return f"{program} {word}" + super().command("").replace(f" {flag('env_id')} {word}", "", 1)
