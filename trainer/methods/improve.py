"""prefkit's own way from a few labels to a policy. It learns from all the steps that nobody labelled, too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import Field

from annotators.settings import TEACHER_NAMES
from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.format.folders import DEFAULT_LABELS
from trainer.core.settings import Needs, Updates
from trainer.online.settings import TEACHER_HELP, Lesson, OnlineSettings
from trainer.policies.settings import RewardedSettings, ShapingSettings

if TYPE_CHECKING:
    from torch import Tensor

    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.policies.actors import Actor
    from trainer.policies.improvement import Improver
    from trainer.policies.learner import Learner


CRITIC_STEPS, SHIFT = 800, 1.4
_SHIFTS = (0.0, 2.8)
"""The others among which rollouts choose."""


def reward_steps(pairs: int) -> int:
    return min(300 + pairs // 4, 3000)


class ImproveSettings(RewardedSettings):
    """Learn a policy from a few labels (recommended). It fits a reward and a critic, and favours the best actions."""

    method = "improve"
    without_flags = ("comparisons",)
    stop_shares = ()
    usual_labels = (DEFAULT_LABELS,)

    steps: Updates = Field(1500, description="Updates of the policy in the last round. Earlier ones take half as many.")
    learning_rate: float = Field(3e-3, gt=0, description="The initial learning rate for the policy, in each round.")
    rounds: int = Field(3, ge=1, le=limits.EPISODES, description="How often the critic and the policy take turns.")
    critic_steps: Updates | None = Field(
        None, description=f"Updates of the critic in a round. [default: {CRITIC_STEPS}, or fewer with little data]"
    )
    reward_steps: Updates | None = Field(
        None, description="Updates of the reward. [default: 300, and one more for every four pairs]"
    )
    shift: float | None = Field(
        None,
        ge=0,
        description="How far a stored action may be shifted, in units of the actions' spread around the clone. "
        f"0 is weighted cloning. [default: {SHIFT}, or chosen by --select; 0 with --network]",
    )
    discount: float = Field(0.98, ge=0, lt=1, description="The discount.")
    fall_back: bool = Field(True, description="Keep the behaviour clone unless the labels beat chance.")

    def falls_back(self, at_chance: bool | None) -> bool:
        return self.fall_back and not (self.reward or self.prefer) and at_chance is not False

    def suited_to(self, dataset: Dataset) -> Self:
        own = super().suited_to(dataset)
        return own.model_copy(update={"shift": 0.0}) if self.network and self.shift is None else own

    def footprint(self, longest: int) -> tuple[int, int, int]:
        return 10, 4096, 0

    def phases(self, learner: Learner, dataset: Dataset) -> Iterator[Phase]:
        from trainer.policies.diagnostics import checked_folds
        from trainer.policies.improvement import Improver
        from trainer.policies.rewards import given_rewards

        given = given_rewards(self, learner, dataset, self.discount)
        folds = checked_folds(learner.pairs) if given is None else ()
        learner.improver = improver = Improver(learner, self.discount, folds)
        actors = {SHIFT if self.shift is None else self.shift: learner.actor}
        if self.shift is None and learner.selects and not learner.spec.action_sizes:
            learner.candidates = {f"shift {SHIFT}": learner.actor}
            actors |= {size: learner.branch(f"shift {size:g}") for size in _SHIFTS}
        return self._phases(learner, improver, actors, given)

    def _phases(
        self, learner: Learner, improver: Improver, actors: Mapping[float, Actor], rewards: Tensor | None
    ) -> Iterator[Phase]:
        from trainer.policies.diagnostics import at_chance
        from trainer.policies.rewards import fitted_rewards
        from trainer.runs.verdict import judge

        task = learner.task
        improver.read()
        if rewards is None:
            pairs = learner.pairs
            yield improver.reward_phase(f"{task} reward", self.reward_steps or reward_steps(len(pairs.labels)))
            plain, margins = improver.fitted()
            learner.verdict = judge(pairs.pairs, margins, cross_validated=True)
            if self.falls_back(at_chance(learner.verdict, pairs)):
                return
            rewards = fitted_rewards(self, learner, plain, self.discount)
        (size, actor), *others = actors.items()
        steps = self.critic_steps or round(CRITIC_STEPS * improver.plenty)
        for number in range(1, self.rounds):
            yield improver.critic_phase(f"{task} critic {number}", number, steps, rewards)
            trained = [(f"{task} policy {number}", actor, size)]
            yield from improver.policy_phases(trained, max(self.steps // 2, 1), self.learning_rate)
        yield improver.critic_phase(f"{task} critic {self.rounds}", self.rounds, steps, rewards)
        trained = [(f"{task} improve", actor, size), *((f"{task} shift {own:g}", each, own) for own, each in others)]
        yield from improver.policy_phases(trained, self.steps, self.learning_rate)


_MOST_ROUNDS = 30
_FIRST_TURNS = 3
"""How often the critic and the policy take turns in the first round. In later ones, they do so once."""
_LATER_BLUR = 0.15
"""Close pairs show where the goal is, which a reward as smooth as the first cannot learn."""


class LoopSettings(ShapingSettings, OnlineSettings):
    """Learn from feedback in a simulator: roll the policy out, ask a judge, refit the reward and improve the policy."""

    method = "loop"
    partners = "close"

    data: str | None = Field(
        None, description="A dataset that names a simulator. [default: the newest that suits, in data/]"
    )
    teacher: str | Callable[..., Any] | None = Field(None, description=f"{TEACHER_HELP} [required]")
    budget: int = Field(
        300, ge=1, le=limits.PAIRS, description="The total number of answers to ask for, skips included."
    )
    rounds: int = Field(
        7,
        ge=1,
        le=limits.EPISODES,
        description="How many rounds. [default: 7, and one more for each 100 answers past 300, to 30]",
    )
    round_episodes: int = Field(20, ge=2, le=limits.EPISODES, description="Episodes in a round.")
    steps: Updates = Field(800, description="Updates of the policy in a round. The first takes three times as many.")
    critic_steps: Updates = Field(
        CRITIC_STEPS, description="Updates of the critic in a round. The first has three times as many."
    )
    reward_steps: Updates | None = Field(
        None, description="Updates of the reward in a round. [default: 300, and one more for every four of --labels]"
    )
    learning_rate: float = Field(
        3e-3, gt=0, description="The initial learning rate for the policy. Later rounds take a third of it."
    )
    shift: float = Field(
        SHIFT, ge=0, description="How far a stored action may be shifted, in units of the data's spread of actions."
    )
    critic_discount: float = Field(0.99, ge=0, lt=1, description="The critic's discount. --discount is a teacher's.")
    noise: float = Field(0.7, gt=0, description="The rollouts' action noise, in the same units as --shift.")

    @property
    def total(self) -> int:
        return self.budget

    @property
    def first_round(self) -> int:
        return 0 if self.labels else self.budget // 3

    def resolved(self) -> Self:
        usual = min(max(self.budget // 100 + 4, self.rounds), self.budget, _MOST_ROUNDS)
        return self if "rounds" in self.model_fields_set else self.model_copy(update={"rounds": usual})

    def _other_defaults(self) -> Collection[str]:
        return *super()._other_defaults(), "rounds"

    @property
    def steers(self) -> bool:
        return self.prefer is not None

    @property
    def needs(self) -> Needs:
        """Where the judge gives no reasons, those for ``--prefer`` must come with ``--labels``."""
        gives_none = self.teacher in TEACHER_NAMES and self.teacher not in ("aspects", "vlm")
        return replace(super().needs, reasons=self.steers and gives_none)

    def check_teacher(self) -> None:
        super().check_teacher()
        if self.needs.reasons and not self.labels:
            raise PrefkitError(
                f"--prefer learns from reasons, and the teacher {self.teacher} gives none. "
                "Add --labels that have some, or use --teacher person, aspects or vlm."
            )

    def begin(self, learner: Learner) -> None:
        from trainer.policies.improvement import Improver

        learner.improver = Improver(learner, self.critic_discount)

    def exploration(self, learner: Learner) -> Tensor:
        if not (improver := _improver(learner)).spread.any():
            improver.read()
        return self.noise * improver.spread

    def learn(self, learner: Learner, lesson: Lesson) -> None:
        from trainer.policies.rewards import fitted_rewards, read_preference

        improver, number = _improver(learner), lesson.number
        improver.read()
        steps = self.reward_steps or reward_steps(lesson.given)
        try:
            read_preference(learner, lesson.dataset, self.prefer)
        except PrefkitError as error:
            raise PrefkitError(f"{error}\nThe answers are saved. To use them in a new run: {lesson.source}.") from None
        blur = () if number == 1 else (_LATER_BLUR,)
        lesson.fit(improver.reward_phase("reward", steps, *blur), repeat=number - 1)
        rewards = fitted_rewards(self, learner, improver.fitted()[0], self.critic_discount)
        # At the first rate, each round would forget the one before it, and success would wobble.
        turns, slowing = (range(_FIRST_TURNS), 1) if number == 1 else ([_FIRST_TURNS + number - 2], 3)
        for turn in turns:
            lesson.fit(improver.critic_phase("critic", turn + 1, self.critic_steps, rewards), repeat=turn)
            trained = [("policy", learner.actor, self.shift)]
            lesson.fit(*improver.policy_phases(trained, self.steps, self.learning_rate / slowing), repeat=turn)

    def step_scores(self, learner: Learner) -> Tensor:
        _improver(learner).read()
        return _improver(learner).fitted()[0]


def _improver(learner: Learner) -> Improver:
    return cast("Improver", learner.improver)
