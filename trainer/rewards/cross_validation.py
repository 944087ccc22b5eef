"""A reward model's predictions for training pairs that it did not see, and the temperature that calibrates them."""

import math

import numpy as np
import torch

from data_cards.base.console import progress
from data_cards.base.seeds import derive_seed
from data_cards.format.records import Floats
from data_cards.store.reader import Dataset
from trainer.core.loop import Adam, seeded, stepper
from trainer.rewards.batches import Batches
from trainer.rewards.metrics import log_loss
from trainer.rewards.model import RewardModel
from trainer.rewards.plan import count_answers
from trainer.rewards.reasons import reason_directions
from trainer.runs.verdict import FEWEST_PAIRS, episode_folds

_ENOUGH_ANSWERS = 300
"""Once the folds so far hold out this many, the rest are not trained."""
_TEMPERATURES = 0.1, 1000.0


def out_of_fold_logits(model: RewardModel, dataset: Dataset, batches: Batches) -> Floats:
    """(N,) for each pair, from a new network that trained on neither of its episodes. NaN where none did."""
    settings, pairs, device = batches.settings, batches.pairs, model.task_embeddings.device
    task, logits = batches.tasks[0], np.full(len(pairs), np.nan)
    folds = episode_folds(pairs, settings.folds) if settings.folds else []
    folds = folds[: math.ceil(len(folds) * _ENOUGH_ANSWERS / count_answers(pairs))]
    spec = model.spec.model_copy(update={"separate_tasks": model.spec.separate_tasks and [task], "temperatures": {}})
    with progress(f"Cross-validating {batches.name}", len(folds), quiet=not folds) as advance:
        for number, fold in enumerate(folds):
            with seeded(derive_seed(settings.seed, "fold", number), device):
                trial = RewardModel(spec, settings.reward_network).to(device)
                trial.network(task).standardize.load_state_dict(model.network(task).standardize.state_dict())
                phase = batches.phase(trial.network(task), torch.from_numpy(fold.trained))
                take = stepper(phase, Adam(phase), device)
                for step in range(phase.steps):
                    take(step)
            thetas = model.task_embeddings
            if settings.reason_use.readout:
                thetas = reason_directions(list(spec.instructions), [pairs[n] for n in fold.trained], batches.reasons)
            trial.task_embeddings.copy_(thetas)
            logits[fold.held] = trial.eval().logits(dataset, [pairs[n] for n in fold.held], read=batches.inputs)
            advance(1)
    return logits


def fit_temperature(logits: Floats, labels: Floats) -> float:
    """What held-out ``logits`` are best divided by. It is 1 where too few are known.

    As in Platt scaling, labels are drawn a little toward a half, so that a run of hits does not claim certainty.
    """
    known = ~np.isnan(logits)
    if (count := int(known.sum())) < FEWEST_PAIRS:
        return 1
    from scipy.optimize import minimize_scalar  # Slow to import, and many labels need no temperature.

    targets = (count * labels[known] + 2) / (count + 4)
    found = minimize_scalar(lambda log: log_loss(logits[known] / math.exp(log), targets), bounds=np.log(_TEMPERATURES))
    return math.exp(found.x)
