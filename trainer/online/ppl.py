"""Online PPL: roll the policy out, log its log-probs, ask the teacher, update, repeat."""

from collections import deque
from pathlib import Path

import torch
from torch import nn

from data_cards.format.records import Episode, Pair
from trainer import simulation
from trainer.core.loop import save_tensors, seeded
from trainer.core.networks import SquashedMLP
from trainer.online.rounds import Rounds, centre_on
from trainer.policies.contrastive import PolicyLabels, contrastive_phase
from trainer.policies.custom import load_score
from trainer.policies.experience import Experience, Preferences
from trainer.policies.model import as_policy
from trainer.policies.settings import ONLINE_DEFAULTS, PPLSettings
from trainer.runs.curves import open_loop
from trainer.runs.folder import WEIGHTS, Run, claim_folder, finish

GATHERED = "data"


def train_online_ppl(settings: PPLSettings, folder: Path, device: torch.device) -> Run:
    if settings.score:
        load_score(settings.score)  # Refused now, and not after the first round.
    rounds = Rounds(settings, settings.eval_episodes)
    given = settings.model_dump(include=settings.model_fields_set, exclude_none=True)
    settings = settings.model_copy(update=ONLINE_DEFAULTS | {"policy_labels": "true"} | given)
    spec = rounds.spec().with_stds([[settings.noise] * len(rounds.info.action_fields)])
    with seeded(settings.seed, device):
        # A mean far outside the action range would clip every sample alike, and exploration would stop.
        actor = SquashedMLP(len(spec.observation_fields), [settings.hidden_size] * 2, len(spec.action_fields))
    for parameter in actor.output.parameters():
        nn.init.zeros_(parameter)  # The first round is then pure noise.
    centre_on(actor.standardize, simulation.recorded_env(rounds.online_task).reset()[0])
    model = nn.ModuleList([actor, rounds]).to(device)
    update = settings.model_copy(update={"steps": settings.round_steps})

    with (
        claim_folder(folder, settings, "policy", spec.model_dump(), {}),
        simulation.open_simulator(spec.simulator, spec.simulator_settings) as simulator,
        simulator.online_dataset(folder / GATHERED, rounds.online_task, settings.command("pref-train ppl")) as gathered,
    ):
        loop = open_loop(folder, model, settings.seed, device)
        recent: deque[tuple[list[Episode], list[Pair]]] = deque(maxlen=settings.window)
        for number in range(settings.rounds):
            act = as_policy(spec, [actor]).actors[rounds.task]
            recent.append(gathered.gather(number, act, settings.noise, settings.round_episodes, rounds.queries(number)))
            experience = Experience([episode for episodes, _ in recent for episode in episodes], device)
            preferences = Preferences([pair for _, pairs in recent for pair in pairs], experience.steps, dense=False)
            log_behavior = PolicyLabels(experience, settings).log_behavior()
            phase = contrastive_phase("ppl", actor, settings.noise, experience, preferences, log_behavior, update)
            loop.fit(phase, repeat=number)
            rounds.measure(number, as_policy(spec, [actor]), simulator)
        loop.close()
        save_tensors(folder / WEIGHTS, nn.ModuleList([actor]).state_dict())
        gathered.commit()
        return finish(folder, rounds.metrics(folder, as_policy(spec, [actor]), [actor]))
