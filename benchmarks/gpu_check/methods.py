"""Every offline method at its default sizes, on arrays that are made here."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from data_cards.format.records import Episode, Pair
from trainer.core.loop import Phase, seeded
from trainer.core.steps import PairSampler, Steps
from trainer.methods.improve import ImproveSettings
from trainer.methods.piql import PIQLSettings
from trainer.methods.ppl import CPLSettings, PPLSettings
from trainer.methods.rewards import BTMultiSettings, BTSettings, ReCouPLeSettings, RFPSettings
from trainer.methods.sft import SFTSettings
from trainer.policies.actors import PolicySpec
from trainer.policies.experience import Experience, Sight
from trainer.policies.learner import Learner
from trainer.policies.settings import PolicySettings
from trainer.rewards.model import RewardModel
from trainer.rewards.network import RewardSpec
from trainer.rewards.settings import PIXEL_DEFAULTS, RewardSettings
from trainer.rewards.training import Batches

_SEEING = {"inputs": "pixels,state", "chunk": 8}
METHODS: dict[str, RewardSettings | PolicySettings] = {
    "bt": BTSettings(),
    "bt-multi": BTMultiSettings(),
    "rfp": RFPSettings(),
    "recouple-ec": ReCouPLeSettings(variant="ec"),
    "recouple-ic": ReCouPLeSettings(variant="ic"),
    "recouple-pixels": ReCouPLeSettings(variant="ec", inputs="pixels,actions", **PIXEL_DEFAULTS),
    "sft": SFTSettings(),
    "cpl": CPLSettings(lambda_loser=0.5, comparisons="sparse"),
    "ppl": PPLSettings(lambda_loser=0.5, comparisons="dense", policy_labels="true"),
    "ppl-centred": PPLSettings(objective="centred", comparisons="dense", policy_labels="true").resolved(),
    "improve": ImproveSettings(rounds=1, fall_back=False),
    "piql": PIQLSettings(comparisons="sparse"),
    "sft-pixels": SFTSettings(freeze=False, batch_size=64, **_SEEING),
    "cpl-pixels": CPLSettings(lambda_loser=0.5, comparisons="sparse", **_SEEING),
    "ppl-pixels": PPLSettings(lambda_loser=0.5, comparisons="dense", policy_labels="true", **_SEEING),
    "improve-pixels": ImproveSettings(rounds=1, fall_back=False, **_SEEING),
    # At the usual temperature, the first updates move the advantage weights more than they lower the loss.
    "piql-pixels": PIQLSettings(comparisons="sparse", temperature=10, **_SEEING),
}
_TASK, _SENTENCES = "toy", ["act high", "it acts higher"]
_STEPS, _OBSERVED, _ACTED, _STD, _EMBEDDING, _FRAME = 64, 39, 4, 0.3, 512, 48
_COLUMNS = {
    "observation_fields": [f"observation_{column}" for column in range(_OBSERVED)],
    "action_fields": [f"action_{column}" for column in range(_ACTED)],
    "unit_free": True,
}


def start(name: str, device: torch.device) -> tuple[nn.Module, Iterator[Phase]]:
    """A method's model, whose first weights are the same on any device, and its phases."""
    settings, episodes = METHODS[name], _episodes()
    pairs = [_pair(a, b) for a, b in itertools.combinations(episodes, 2)]
    with seeded(0, device):
        # A flat frame is the same after any shift, and each device draws shifts of its own.
        frames = torch.randint(256, (len(episodes) * _STEPS, 1, 1, 3), dtype=torch.uint8).expand(-1, _FRAME, _FRAME, -1)
        if isinstance(settings, PolicySettings):
            spec = PolicySpec(**_COLUMNS, tasks=[_TASK], hidden_size=settings.hidden_size)
            experience = Experience(episodes, device, unit_free=True)
            if settings.inputs:
                spec = spec.model_copy(update={"chunk": settings.chunk, "frame_size": (_FRAME, _FRAME)})
                rows = torch.arange(len(frames))
                experience.add_sight(Sight("frames", frames, rows[::4].clone(), rows // 4).to(device))
            learner = Learner(_TASK, spec, experience, frozen=settings.freeze)
            learner.pairs = PairSampler(pairs, learner.experience.steps, dense=settings.comparisons == "dense")
            own = settings.phases(learner, None)  # Only a reward that is given reads the dataset.
            return learner.to(device), learner.phases(settings.cloning_steps, own, settings.encoder_steps)
        model = RewardModel(_spec(settings)).to(device)
        embeddings = (torch.randn(1, _EMBEDDING) + torch.randn(2, _EMBEDDING) / 2) / 10  # As alike as T5's are.
    model.task_embeddings.copy_(embeddings[:1])
    inputs = model.spec.inputs(Steps(episodes, torch.device("cpu")), frames if settings.inputs else None)
    network = model.network(_TASK)
    if inputs.widths:
        network.standardize.fit(inputs.numbers)
    return model, iter([Batches(model, inputs, pairs, {_SENTENCES[1]: embeddings[1]}, settings).phase(network)])


def _spec(settings: RewardSettings) -> RewardSpec:
    return RewardSpec(
        **_COLUMNS,
        hidden_size=settings.hidden_size,
        language_model="",
        bounded=settings.bounded,
        embedding_size=_EMBEDDING,
        instructions={_TASK: _SENTENCES[0]},
        separate_tasks=[_TASK] if settings.model_for_each_task else None,
        observation_columns=[] if settings.inputs else None,
        frame_size=(_FRAME, _FRAME) if settings.inputs else None,
    )


def _episodes() -> list[Episode]:
    """Each policy follows the first observations, with a bias of its own. A higher action earns more."""
    rng, episodes = np.random.default_rng(0), []
    for bias in np.linspace(-0.5, 0.5, 24):
        observations = rng.normal(size=(_STEPS + 1, _OBSERVED))
        means, noise = observations[:-1, :_ACTED] / 2 + bias, rng.normal(size=(_STEPS, _ACTED))
        episode = Episode(
            task=_TASK,
            policy=f"bias {bias:.2f}",
            observations=observations,
            actions=(actions := means + _STD * noise),
            rewards=(actions - observations[:-1, :_ACTED] / 2).sum(1),
            policy_means=means,
            policy_stds=np.full_like(means, _STD),
            log_probs=(-(noise**2) / 2 - np.log(_STD * np.sqrt(2 * np.pi))).sum(1),
        )
        episodes.append(episode)
    return [episodes[index] for index in rng.permutation(len(episodes))]


def _pair(a: Episode, b: Episode) -> Pair:
    score_a, score_b = (float(np.sum(episode.rewards)) for episode in (a, b))
    return Pair(
        task=_TASK,
        instruction=_SENTENCES[0],
        episode_a=a.episode_id,
        start_a=0,
        episode_b=b.episode_id,
        start_b=0,
        length=_STEPS,
        label=float(score_a > score_b),
        score_a=score_a,
        score_b=score_b,
        reason=_SENTENCES[1],
        annotator="return",
    )
