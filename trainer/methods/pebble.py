"""Online reward learning in the manner of PEBBLE (Lee et al., 2021), on Stable-Baselines3's SAC.

As in PEBBLE, an ensemble of bounded rewards is fitted to the preferences, and the whole replay buffer is relabelled
after each fit. Unlike it, the first round is random actions and not entropy-driven pre-training, and queries are drawn
at random.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from trainer.core.settings import BatchSize, Updates
from trainer.online.settings import OnlineSettings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from data_cards.format.records import Floats
    from trainer.core.loop import Phase
    from trainer.online.rounds import Rounds

_ENSEMBLE = 3
_REWARD_PAIRS = 32
_REWARD_LEARNING_RATE = 1e-3
_STD_STATES, _STD_SAMPLES = 256, 64
_SAC_LAYERS = {"hidden.0": "latent_pi.0", "hidden.1": "latent_pi.2", "output": "mu"}


class PebbleSettings(OnlineSettings):
    """Online PPL's baseline: learn a reward from the teacher's answers, and run SAC on it.

    SAC's state is not kept, so an unfinished run that is resumed starts again.
    """

    method = "pebble"
    sac_steps: Updates = Field(800, description="Updates of SAC in a round.")
    batch_size: BatchSize = Field(256, description="Steps in an update of SAC.")
    learning_rate: float = Field(1e-3, gt=0, description="SAC's learning rate.")

    def learn(self, rounds: Rounds) -> None:
        import numpy as np
        import torch

        from trainer.policies.actors import new_critic

        actor, env, length = rounds.actor, rounds.env, self.round_episodes * self.episode_length
        width = len(actor.spec.observation_fields) + len(actor.spec.action_fields)
        ensemble = torch.nn.ModuleList(rounds.centred(new_critic(actor.spec, width)) for _ in range(_ENSEMBLE))
        mean, scale = (actor.get_buffer(f"standardize.{name}").numpy() for name in ("mean", "scale"))
        sac = self._sac(rounds, mean, scale)
        buffer = sac.replay_buffer
        for _ in rounds.each(ensemble.to(rounds.device), sac.actor, sac.critic, resume=False):
            sac.learn(length, reset_num_timesteps=False)
            rounds.ask(env.episodes[-self.round_episodes :])
            rounds.fit(self._reward_phase(ensemble, rounds))
            held = slice(buffer.pos)
            inputs = np.concatenate([buffer.observations[held] * scale + mean, buffer.actions[held]], -1, dtype="f4")
            with torch.no_grad():
                buffer.rewards[held] = _rewards(ensemble, torch.from_numpy(inputs).to(rounds.device)).mean(0).cpu()
            sac.train(self.sac_steps, self.batch_size)
            for ours, theirs in _SAC_LAYERS.items():
                actor.get_submodule(ours).load_state_dict(sac.actor.get_submodule(theirs).state_dict())
        # The spread of SAC's actions depends on the state, so it is averaged over some of the last round's.
        states = buffer.observations[buffer.pos - length : buffer.pos : max(length // _STD_STATES, 1), 0]
        rounds.stds = np.std([sac.predict(states)[0] for _ in range(_STD_SAMPLES)], axis=0, ddof=1).mean(0).tolist()

    def _sac(self, rounds: Rounds, mean: Floats, scale: Floats) -> Any:
        """It never sees the true reward: it collects zeros, which are relabelled before it trains on them."""
        from gymnasium.wrappers import TransformObservation, TransformReward
        from stable_baselines3 import SAC

        env, length = TransformReward(rounds.env, lambda reward: 0.0), self.round_episodes * self.episode_length
        return SAC(
            "MlpPolicy",
            TransformObservation(env, lambda observation: (observation - mean) / scale, env.observation_space),
            learning_rate=self.learning_rate,
            buffer_size=self.rounds * length + 1,
            learning_starts=length,
            gradient_steps=0,
            tau=0.01,
            ent_coef="auto_0.1",
            policy_kwargs={"net_arch": [self.hidden_size] * 2, "optimizer_kwargs": {"fused": True}},
            seed=self.seed,
            device=rounds.device,
        )

    def _reward_phase(self, ensemble: nn.ModuleList, rounds: Rounds) -> Phase:
        from trainer.core.loop import Phase
        from trainer.core.pairs import PairSampler
        from trainer.policies.experience import Experience
        from trainer.rewards.losses import bradley_terry

        experience = Experience(rounds.env.episodes, rounds.device)
        pairs = PairSampler(rounds.answers, experience.steps)

        def draw() -> tuple[Tensor, ...]:
            rows, inside, labels = pairs.draw(_REWARD_PAIRS)
            return experience.state_actions(rows), inside, labels

        def loss(inputs: Tensor, inside: Tensor, labels: Tensor) -> Tensor:
            return bradley_terry((inside * _rewards(ensemble, inputs)).sum(-1), labels.expand(_ENSEMBLE, -1)).mean()

        return Phase("reward", ensemble, draw, loss, self.round_steps, _REWARD_LEARNING_RATE)


def _rewards(ensemble: nn.ModuleList, inputs: Tensor) -> Tensor:
    """(members, ...) between -1 and 1."""
    import torch

    return torch.stack([member(inputs).tanh()[..., 0] for member in ensemble])
