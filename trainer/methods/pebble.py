"""Online reward learning in the manner of PEBBLE (Lee et al., 2021), on Stable-Baselines3's SAC.

As in PEBBLE, an ensemble of bounded rewards is fitted to the preferences, and the whole replay buffer is relabelled
after each fit. Unlike it, there is no entropy-driven pre-training, queries are drawn at random, and rollouts have
SAC's mean spread in every state.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from trainer.core.settings import BatchSize, Updates
from trainer.online.settings import BaselineSettings, Lesson

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.core.loop import Phase
    from trainer.policies.learner import Learner

_ENSEMBLE = 3
_REWARD_PAIRS = 32
_REWARD_LEARNING_RATE = 1e-3
_STD_STATES, _STD_SAMPLES = 256, 64
_SAC_LAYERS = {"hidden.0": "latent_pi.0", "hidden.1": "latent_pi.2", "output": "mu"}


class PebbleSettings(BaselineSettings):
    """A baseline in the manner of PEBBLE: learn a reward from the judge's answers, and run SAC on it."""

    method = "pebble"
    sac_steps: Updates = Field(800, description="Updates of SAC in a round.")
    batch_size: BatchSize = Field(256, description="Steps in an update of SAC.")
    learning_rate: float = Field(1e-3, gt=0, description="SAC's learning rate.")

    def begin(self, learner: Learner) -> None:
        import gymnasium
        import torch
        from stable_baselines3 import SAC
        from stable_baselines3.common.logger import Logger

        from trainer.policies.actors import new_critic

        experience, spaces = learner.experience, gymnasium.Env[Any, Any]()
        states, actions = experience.states.shape[1], experience.actions.shape[1]
        spaces.observation_space = gymnasium.spaces.Box(-torch.inf, torch.inf, (states,))
        spaces.action_space = gymnasium.spaces.Box(-1, 1, (actions,))
        networks = {"net_arch": [self.hidden_size] * 2, "optimizer_kwargs": {"fused": True}}
        own: dict[str, Any] = {"tau": 0.01, "ent_coef": "auto_0.1", "seed": self.seed, "device": experience.device}
        sac = SAC("MlpPolicy", spaces, self.learning_rate, buffer_size=1, policy_kwargs=networks, **own)
        sac.set_logger(Logger(None, []))
        vars(learner)["sac"] = sac
        learner.sac_networks = torch.nn.ModuleList([sac.actor, sac.critic, sac.critic_target])
        learner.register_buffer("log_entropy_weight", sac.log_ent_coef)
        learner.rewards = torch.nn.ModuleList(new_critic(learner.spec, states + actions) for _ in range(_ENSEMBLE))

    def exploration(self, learner: Learner) -> Tensor:
        """The spread of SAC's actions depends on the state, so it is averaged over some of the latest."""
        import torch

        from trainer.core.loop import seeded

        states = _standardized(learner, learner.experience.states[-self.round_episodes * self.episode_length :])
        states = states[:: max(len(states) // _STD_STATES, 1)]
        with torch.no_grad(), seeded(self.seed, states.device):
            return torch.stack([vars(learner)["sac"].actor(states) for _ in range(_STD_SAMPLES)]).std(0).mean(0)

    def learn(self, learner: Learner, lesson: Lesson) -> None:
        import torch
        from stable_baselines3.common.buffers import ReplayBuffer

        lesson.fit(self._reward_phase(learner), repeat=lesson.number - 1)
        sac, experience = vars(learner)["sac"], learner.experience
        # The last step of an episode has no next state here, which only a termination does without.
        ended, last = torch.zeros_like(experience.rows), experience.bounds[1:] - 1
        ended[last] = ended.new_tensor([1 if episode.terminated else -1 for episode in experience.steps.episodes])
        rows, states = experience.rows[ended >= 0], _standardized(learner, experience.states)
        columns = {
            "observations": states[rows],
            "next_observations": states[rows + 1 - ended[rows]],
            "actions": (2 * experience.actions - 1 if learner.spec.action_sizes else experience.actions)[rows],
            "rewards": self.step_scores(learner)[rows],
            "dones": ended[rows],
        }
        sac.replay_buffer = buffer = ReplayBuffer(len(rows), sac.observation_space, sac.action_space, sac.device)
        for name, column in columns.items():
            getattr(buffer, name)[:, 0] = column.cpu().numpy()
        buffer.full = True
        layers = [(learner.actor.get_submodule(a), sac.actor.get_submodule(b)) for a, b in _SAC_LAYERS.items()]
        for ours, theirs in layers:
            theirs.load_state_dict(ours.state_dict())
        sac.train(self.sac_steps, self.batch_size)
        for ours, theirs in layers:
            ours.load_state_dict(theirs.state_dict())

    def step_scores(self, learner: Learner) -> Tensor:
        import torch

        with torch.no_grad():
            blocks = learner.experience.rows.split(4096)
            return torch.cat([_rewards(learner, learner.experience.state_actions(rows)).mean(0) for rows in blocks])

    def _reward_phase(self, learner: Learner) -> Phase:
        from trainer.core.loop import Phase
        from trainer.rewards.losses import bradley_terry

        def draw() -> tuple[Tensor, ...]:
            rows, inside, labels = learner.pairs.draw(_REWARD_PAIRS)
            return learner.experience.state_actions(rows), inside, labels

        def loss(inputs: Tensor, inside: Tensor, labels: Tensor) -> Tensor:
            return bradley_terry((inside * _rewards(learner, inputs)).sum(-1), labels.expand(_ENSEMBLE, -1)).mean()

        return Phase("reward", learner.get_submodule("rewards"), draw, loss, self.round_steps, _REWARD_LEARNING_RATE)


def _standardized(learner: Learner, states: Tensor) -> Tensor:
    return learner.actor.get_submodule("standardize")(states)


def _rewards(learner: Learner, inputs: Tensor) -> Tensor:
    """(members, ...) between -1 and 1, from states and actions. The states are standardised as the policy's are."""
    import torch

    width = len(learner.spec.observation_fields)
    inputs = torch.cat([_standardized(learner, inputs[..., :width]), inputs[..., width:]], -1)
    return torch.stack([member(inputs).tanh()[..., 0] for member in learner.get_submodule("rewards").children()])
