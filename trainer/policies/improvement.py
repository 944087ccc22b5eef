"""The reward, the critic and the policy update of ``improve``, which the online loop shares.

The policy clones the data again. Each step counts by its advantage, and its action is shifted a bounded distance up
the critic's slope. The shift fades as a state's value nears the best in the data: a few labels tell progress from
none, but not exactly where the goal is, so there the policy keeps to what the best episodes did.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from data_cards.format.records import Floats
from trainer.core.loop import Phase
from trainer.core.networks import Ensemble, Standardize
from trainer.core.steps import joined, one_hot_actions
from trainer.policies.actors import Actor, Inputs
from trainer.policies.experience import weighted_rows
from trainer.policies.learner import CLONING_BATCH, Learner
from trainer.runs.verdict import Fold

_REWARDS, _REWARD_WIDTH, _REWARD_PAIRS, _SEGMENT_SAMPLES = 3, 64, 48, 4
_REWARD_RATE, _REWARD_DECAY, _INPUT_NOISE = 3e-3, 3.0, 0.3
_SHARPNESS, _MISTAKES = 3, 0.15
"""P(a wins) is S_a³ / (S_a³ + S_b³), held this far from 0 and 1 so that a wrong label costs little."""
_ACTION_SCALE = 0.3
"""A reward reads the action only where the labels need it to, since its slope would go straight into the shift."""
_CRITIC_RATE, _TARGET_RATE, _TARGET_NOISE = 2e-3, 0.05, 0.3
_LONGEST_LOOKAHEAD, _VISIBLE_CHANGE = 8, 0.3
"""A return spans the steps in which a column of the state typically changes by this much of its spread."""
_SELECTIVITY, _LARGEST_WEIGHT = 2.5, 100.0
_POLICY_DECAY, _LEAST_WEIGHT_LIMIT = 0.17, 5.0
_AMPLE_STEPS, _SCARCEST = 2500, 0.15
"""For each column of the state. With fewer steps, the critic would fit their noise."""
_CHANGE_SCALE, _LIMIT = 10.0, 10.0
_BLOCK, _SAMPLE = 1024, 20_000


class Improver(nn.Module):
    """Add it to the learner as a submodule. Call :meth:`read` once the clone is fitted, and after new experience.

    Beside the rewards that it learns from, it fits one to each of ``folds``, to cross-validate them.
    """

    round: Tensor
    spread: Tensor
    """(A,) that of the first data's actions around the clone's."""

    def __init__(self, learner: Learner, discount: float, folds: Sequence[Fold] = ()) -> None:
        super().__init__()
        self._learner, self._discount, self._folds = (lambda: learner), discount, folds
        experience, members = learner.experience, _REWARDS + len(folds)
        self._sample = slice(None, None, len(experience.rows) // _SAMPLE + 1)
        width = 2 * experience.states.shape[1]
        self.standardize = Standardize(width, unit_free=experience.unit_free).to(experience.device)
        self._fit_scales()
        width += experience.actions.shape[1]
        self.reward = Ensemble(members, width, _REWARD_WIDTH)
        self.reward.ending = nn.Parameter(torch.zeros(members, 1, 1))
        self.q = Ensemble(2, width, learner.spec.hidden_size, normalized=True)
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        self.evaluated = copy.deepcopy(learner.actor)
        """The policy as it was when the round began. A resumed run needs it, since the actor may have moved since."""
        self.register_buffer("round", torch.tensor(0))
        self.register_buffer("spread", torch.zeros(experience.actions.shape[1]))

    def _fit_scales(self) -> None:
        self.standardize.fit(motion := self._motion(self._learner().experience.rows[self._sample].contiguous()))
        states, changes = (motion - motion.median(0).values).abs().mean(0).chunk(2)
        paces = (changes / _CHANGE_SCALE / states)[states > 0]
        pace = float(paces.median()) if len(paces) else 1
        self._lookahead = min(_VISIBLE_CHANGE / max(pace, 1e-6), _LONGEST_LOOKAHEAD)

    def read(self) -> None:
        """Measure each stored action from the clone's, in units of ``spread``."""
        learner, experience = self._learner(), self._learner().experience
        if learner.spec.sees_frames:
            self._fit_scales()  # Only now are there codes.
        self._cloned, self._following = experience.mean_actions(learner.clone), experience.next_states()
        if not self.spread.any():
            self.spread.copy_((experience.actions - self._cloned).square().mean(0).sqrt().clamp(min=1e-3))
        self._taken = self._offsets(experience.actions)

    @property
    def plenty(self) -> float:
        """Up to 1. With less, returns look further ahead, weights and shifts are milder, and the policy decays more."""
        rows, columns = self._learner().experience.states.shape
        return min(max(rows / columns / _AMPLE_STEPS, _SCARCEST), 1)

    def reward_phase(self, name: str, steps: int, blur: float = _INPUT_NOISE) -> Phase:
        """Fit rewards between 0 and 1 to the learner's pairs, by the linear model of LiRE (Choi et al., 2024).

        Noise of the spread ``blur`` on their standardised inputs keeps them smooth.
        """
        pairs, network = self._learner().pairs, self.reward
        counted = pairs.labels.new_zeros(len(network.ending), len(pairs.labels))  # type: ignore[arg-type]
        counted[:_REWARDS] = 1
        for own, fold in zip(counted[_REWARDS:], self._folds, strict=True):
            own[fold.trained] = 1
        # Where sums are compared, the shorter side earns a learned reward for each step that it lacks.
        lacking = (pairs.lengths.amax(1, keepdim=True) - pairs.lengths) * pairs.summed

        def draw() -> tuple[Tensor, ...]:
            chosen = pairs.choose(_REWARD_PAIRS)
            rows, weights = pairs.rows(chosen, _SEGMENT_SAMPLES)
            steps = self._transitions(rows.flatten())
            noise = torch.randn_like(torch.cat(steps, -1))
            return noise, weights, lacking[chosen], pairs.labels[chosen], counted[:, chosen], *steps

        def loss(
            noise: Tensor, weights: Tensor, lacks: Tensor, labels: Tensor, counts: Tensor, *steps: Tensor
        ) -> Tensor:
            rewards = network(self._reward_inputs(*steps) + blur * noise).sigmoid()
            scores = (rewards.unflatten(1, weights.shape) * weights).sum(-1) + lacks * network.ending.sigmoid()  # type: ignore[operator]
            a, b = (scores + 1e-3).log().unbind(-1)
            wins = _MISTAKES + (1 - 2 * _MISTAKES) * (_SHARPNESS * (a - b)).sigmoid()
            # Given weights, the function of this name in torch.nn loads sympy, which takes half a second.
            return torch.ops.aten.binary_cross_entropy(wins, labels.expand_as(wins), counts)

        # The decay over the whole phase is that of a fixed prior, which more labels and their updates outweigh.
        return Phase(name, network, draw, loss, steps, _REWARD_RATE, _REWARD_DECAY * 300 / max(steps, 300))

    def fitted(self) -> tuple[Tensor, Floats]:
        """The reward of each step (N,), and for each pair, side a's score minus b's by the fold that held it out.

        That is NaN where none did. Where sums were compared, an ending's reward is 0.
        """
        pairs, offsets = self._learner().pairs, self.reward.ending.sigmoid().flatten()  # type: ignore[operator]
        every = self._each(
            lambda *step: self.reward(self._reward_inputs(*step)).sigmoid().T - offsets, self._transitions
        )
        margins = np.full(len(pairs.labels), np.nan)
        for rewards, fold in zip(every.T[_REWARDS:], self._folds, strict=True):
            margins[fold.held] = torch.sub(*(pairs.sums(rewards) * pairs.scales.cpu()).T).numpy()[fold.held]
        return every[:, :_REWARDS].mean(1), margins

    def critic_phase(self, name: str, number: int, steps: int, rewards: Tensor) -> Phase:
        """Begin round ``number``, from 1: fit Q of the learner's actor to ``rewards`` (N,), by n-step returns."""
        learner, experience = self._learner(), self._learner().experience
        if self.round < number:
            self.evaluated.load_state_dict(learner.actor.state_dict())
            self.round.fill_(number)
        self._chosen = self._offsets(self._actions(self.evaluated))
        self._look_ahead(rewards * 15 * (1 - self._discount))
        draw_rows = weighted_rows(torch.ones_like(experience.rows), CLONING_BATCH)
        noise = 0 if learner.spec.action_sizes else _TARGET_NOISE

        def draw() -> tuple[Tensor, ...]:
            rows = draw_rows()
            later = self._later[rows]
            chosen = self._chosen[later]
            then = self._motion(later), chosen + noise * torch.randn_like(chosen)
            return self._motion(rows), self._taken[rows], self._returns[rows], self._discounts[rows], *then

        def loss(motion: Tensor, taken: Tensor, returns: Tensor, discounts: Tensor, *then: Tensor) -> Tensor:
            backup = returns + discounts * self._value(*then)
            return (self.q(self._critic_inputs(motion, taken)) - backup).square().mean()

        slow, fast = tuple(self.target.parameters()), tuple(self.q.parameters())
        follow = torch.no_grad()(lambda: torch._foreach_lerp_(slow, fast, _TARGET_RATE))
        return Phase(name, self.q, draw, loss, steps, _CRITIC_RATE, after_step=follow)

    def policy_phases(self, actors: Iterable[tuple[str, Actor, float]], steps: int, rate: float) -> list[Phase]:
        """End the round: for each name, actor and longest shift in spreads, the phase that trains that actor."""
        experience, spec = self._learner().experience, self._learner().spec
        values = self._each(self._value, lambda rows: (self._motion(rows), self._chosen[rows]))
        advantages = self._returns + self._discounts * values[self._later] - values
        scores = (advantages - advantages.mean()) / advantages.std(correction=0).clamp(min=1e-12)
        limit = max(_LARGEST_WEIGHT * self.plenty**2, _LEAST_WEIGHT_LIMIT)
        decay = 0 if spec.network else _POLICY_DECAY / self.plenty
        draw_rows = weighted_rows((_SELECTIVITY * scores).exp().clamp(max=limit), CLONING_BATCH)
        shifts = torch.zeros_like(self._taken) if spec.action_sizes else self._shifts(values)

        def phase(name: str, actor: Actor, size: float) -> Phase:
            def draw() -> tuple[Tensor, ...]:
                return (rows := draw_rows()), size * shifts[experience.window(rows, 0, actor.chunk)]

            def loss(inputs: Inputs, samples: Tensor, shift: Tensor) -> Tensor:
                return actor.loss(inputs, samples + shift).mean()

            return replace(experience.phase(name, actor, draw, loss, steps, rate), weight_decay=decay)

        return [phase(*each) for each in actors]

    def _shifts(self, values: Tensor) -> Tensor:
        """(N, A) up the slope of Q at each stored action, by less than one spread whatever the reward's scale."""

        @torch.enable_grad()
        def slope(motion: Tensor, taken: Tensor) -> Tensor:
            taken = taken.clone().requires_grad_()
            return torch.autograd.grad(self.target(self._critic_inputs(motion, taken)).sum(), taken)[0]

        slopes = self._each(slope, lambda rows: (self._motion(rows), self._taken[rows]))
        sizes = slopes.norm(dim=-1, keepdim=True)
        low, high = values[self._sample].quantile(values.new_tensor([0.1, 0.9]))
        room = ((high - values) / (high - low).clamp(min=1e-12)).clamp(0, 1).square()
        return self.plenty * room[:, None] * self.spread.to(room) * slopes / (sizes + sizes.median()).clamp(min=1e-30)

    def _look_ahead(self, rewards: Tensor) -> None:
        """For each row, the return of the next few steps, the row after those, and the discount of its value."""
        experience = self._learner().experience
        rows = experience.rows
        steps = max(round(self._lookahead / self.plenty), 1)
        last = experience.bounds[torch.bucketize(rows, experience.bounds, right=True)] - 1
        taken = (last + 1 - rows).clamp(max=steps)
        self._returns = torch.zeros_like(rewards)
        for step in range(steps):
            self._returns += self._discount**step * rewards.roll(-step) * (step < taken)
        # Past the end of an episode that was cut off, its last step's value stands in.
        ended = (rows + taken > last) & torch.isin(last, experience.terminal_rows())
        self._later, self._discounts = (rows + taken).minimum(last), self._discount**taken * ~ended

    def _actions(self, actor: Actor) -> Tensor:
        """(N, A) those that ``actor`` would take, within the range of the stored ones."""
        experience, sizes = self._learner().experience, self._learner().spec.action_sizes
        outputs = experience.each_step(actor, lambda inputs, _: actor.act(inputs)[:, 0])
        if sizes:
            return one_hot_actions(torch.stack([part.argmax(-1) for part in outputs.split(sizes, -1)], -1), sizes)
        return outputs.clamp(*experience.actions.aminmax(dim=0))

    def _offsets(self, actions: Tensor) -> Tensor:
        return (actions - self._cloned) / self.spread.to(actions)

    @torch.no_grad()
    def _each(self, compute: Callable[..., Tensor], read: Callable[[Tensor], Iterable[Tensor]]) -> Tensor:
        rows, device = self._learner().experience.rows, self.round.device
        blocks = (compute(*(each.to(device) for each in read(block))) for block in rows.split(_BLOCK))
        return joined((block.to(rows.device) for block in blocks), len(rows))

    def _value(self, motion: Tensor, actions: Tensor) -> Tensor:
        return self.target(self._critic_inputs(motion, actions)).mean(0)

    def _motion(self, rows: Tensor) -> Tensor:
        """(B, 2 D) the state, and its change from the step before, in which an action's effect shows first."""
        experience = self._learner().experience
        before, now = experience.states[experience.window(rows, -1, 2)].unbind(1)
        return torch.cat([now, _CHANGE_SCALE * (now - before)], -1)

    def _transitions(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._learner().experience.states[rows], self._following(rows), self._taken[rows]

    def _critic_inputs(self, motion: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self.standardize(motion), actions], -1).clamp(-_LIMIT, _LIMIT)

    def _reward_inputs(self, state: Tensor, following: Tensor, actions: Tensor) -> Tensor:
        mean, scale = (each[: state.shape[1]] for each in (self.standardize.mean, self.standardize.scale))
        states = [(each - mean) / scale for each in (state, following)]
        return torch.cat([*states, _ACTION_SCALE * actions], -1).clamp(-_LIMIT, _LIMIT)
