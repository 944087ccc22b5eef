"""Online reward learning in the manner of PEBBLE (Lee et al., 2021), on Stable-Baselines3's SAC.

As in PEBBLE, an ensemble of bounded rewards is fitted to the preferences, and the whole replay buffer is relabelled
after each fit. Unlike it, the first round is random actions and not entropy-driven pre-training, and queries are drawn
at random. SAC's state is not kept, so a resumed run starts again.
"""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import SAC
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from data_cards.format.records import Floats, Pair
from trainer import simulation
from trainer.core.devices import Batch
from trainer.core.loop import Phase, save_tensors, seeded
from trainer.core.networks import SquashedMLP
from trainer.online.rounds import Rounds, centre_on
from trainer.policies.experience import Experience, Preferences
from trainer.policies.model import as_policy
from trainer.policies.settings import PebbleSettings
from trainer.runs.curves import open_loop
from trainer.runs.folder import CHECKPOINT, WEIGHTS, Run, claim_folder, finish

_ENSEMBLE = 3
_REWARD_PAIRS = 32
_REWARD_LEARNING_RATE = 1e-3
_STD_STATES, _STD_SAMPLES = 256, 64


def train_pebble(settings: PebbleSettings, folder: Path, device: torch.device) -> Run:
    rounds = Rounds(settings, settings.eval_episodes)
    spec, env = rounds.spec(), simulation.recorded_env(rounds.online_task)
    observed, acted, hidden = len(spec.observation_fields), len(spec.action_fields), [settings.hidden_size] * 2
    round_length = settings.round_episodes * settings.episode_length
    with claim_folder(folder, settings, "policy", spec.model_dump(), {}), seeded(settings.seed, device):
        actor = SquashedMLP(observed, hidden, acted)
        ensemble = nn.ModuleList(SquashedMLP(observed + acted, hidden, 1) for _ in range(_ENSEMBLE)).to(device)
        first = env.reset()[0]
        for network in (actor, *ensemble):
            centre_on(network.standardize, first)
        mean, scale = actor.standardize.mean.numpy(), actor.standardize.scale.numpy()

        @torch.no_grad()
        def learned_rewards(standardized: Floats, actions: Floats) -> Floats:
            inputs = np.concatenate([standardized * scale + mean, actions], axis=-1, dtype=np.float32)
            return _rewards(ensemble, torch.from_numpy(inputs).to(device)).mean(0).cpu().numpy()

        # SAC never sees the true reward: it collects zeros, which are relabelled before it trains on them.
        seen = gymnasium.wrappers.TransformReward(env, lambda reward: 0.0)
        sac = SAC(
            "MlpPolicy",
            gymnasium.wrappers.TransformObservation(seen, lambda o: (o - mean) / scale, env.observation_space),
            learning_rate=settings.learning_rate,
            buffer_size=settings.rounds * round_length + 1,
            learning_starts=round_length,
            gradient_steps=0,
            tau=0.01,
            ent_coef="auto_0.1",
            policy_kwargs={"net_arch": hidden, "optimizer_kwargs": {"fused": True}},
            seed=settings.seed,
            device=device,
        )
        buffer: Any = sac.replay_buffer
        (folder / CHECKPOINT).unlink(missing_ok=True)
        loop = open_loop(folder, ensemble, settings.seed, device)
        pairs: list[Pair] = []
        with simulation.open_simulator(spec.simulator, spec.simulator_settings) as simulator:
            for number in range(settings.rounds):
                sac.learn(round_length, reset_num_timesteps=False)
                pairs += rounds.online_task.ask(
                    env.episodes[-settings.round_episodes :], rounds.queries(number), number
                )
                loop.fit(_reward_phase(ensemble, Experience(env.episodes, device), pairs, settings), repeat=number)
                held = slice(buffer.pos)
                buffer.rewards[held] = learned_rewards(buffer.observations[held], buffer.actions[held])
                sac.train(settings.sac_steps, settings.batch_size)
                layers = [sac.actor.latent_pi[0], sac.actor.latent_pi[2], sac.actor.mu]
                for ours, theirs in zip([*actor.hidden, actor.output], layers, strict=True):
                    ours.load_state_dict(theirs.state_dict())
                rounds.measure(number, as_policy(spec, [actor]), simulator)
        loop.close()
        save_tensors(folder / WEIGHTS, nn.ModuleList([actor]).state_dict())
        spec = spec.with_stds([_action_stds(sac, buffer.observations[buffer.pos - round_length : buffer.pos, 0])])
        metrics = rounds.metrics(folder, as_policy(spec, [actor]), [sac.actor, sac.critic, ensemble])
        return finish(folder, metrics, spec.model_dump())


def _action_stds(sac: SAC, observations: Floats) -> list[float]:
    """(A,) the spread of SAC's actions, which depends on the state, as its mean over some of ``observations``."""
    states = observations[:: max(len(observations) // _STD_STATES, 1)]
    return np.std([sac.predict(states)[0] for _ in range(_STD_SAMPLES)], axis=0, ddof=1).mean(0).tolist()


def _rewards(ensemble: nn.ModuleList, inputs: Tensor) -> Tensor:
    """(members, ...) between -1 and 1."""
    return torch.stack([member(inputs)[..., 0] for member in ensemble])


def _reward_phase(
    ensemble: nn.ModuleList, experience: Experience, pairs: list[Pair], settings: PebbleSettings
) -> Phase:
    preferences = Preferences(pairs, experience.steps, dense=False)
    inputs = torch.cat([experience.observations, experience.actions], dim=1)

    def draw() -> Batch:
        rows, inside, labels = preferences.draw(_REWARD_PAIRS)
        return inputs[rows], inside, labels

    def loss(seen: Tensor, inside: Tensor, labels: Tensor) -> Tensor:
        returns = (inside * _rewards(ensemble, seen)).sum(-1)
        return binary_cross_entropy_with_logits(returns[..., 0] - returns[..., 1], labels.expand(len(ensemble), -1))

    return Phase("reward", ensemble, draw, loss, settings.round_steps, _REWARD_LEARNING_RATE)
