"""ReCouPLe-IC as its authors size it: a 512-512 MLP, 256 pairs, and all 64 steps of each segment."""

import itertools
import tempfile
import time
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

import trainer
from data_cards import open_dataset
from trainer.core import loop
from trainer.core.pretrained import embed_sentences
from trainer.rewards.losses import recouple_ic

DATA = "data/metaworld"
WARM_UP, UPDATES = 3, 12


def plain() -> dict[str, float]:
    """An embedding for each step, and a DataLoader. Sentences are embedded beforehand, as in prefkit."""
    dataset = open_dataset(DATA)
    pairs = dataset.pairs()
    steps = {
        episode.episode_id: torch.cat([torch.tensor(episode.observations[:-1]), torch.tensor(episode.actions)], dim=1)
        for episode in dataset.episodes(arrays=["observations"])
    }
    sentences = sorted({text for pair in pairs for text in (pair.instruction, pair.reason) if text})
    vectors = dict(zip(sentences, embed_sentences(sentences, "google-t5/t5-small"), strict=True))
    rows = [
        (
            steps[p.episode_a][p.start_a : p.start_a + p.length],
            steps[p.episode_b][p.start_b : p.start_b + p.length],
            vectors[p.instruction],
            vectors[p.reason or p.instruction],
            p.reason is not None,
            torch.tensor(p.label),
        )
        for p in pairs
    ]
    encoder = nn.Sequential(nn.Linear(43, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
    optimizer, ends = torch.optim.Adam(encoder.parameters(), 3e-4), []
    for a, b, *rest in itertools.islice(DataLoader(rows, batch_size=256, shuffle=True), WARM_UP + UPDATES):
        batch = trainer.RewardBatch(torch.stack([encoder(a).sum(1), encoder(b).sum(1)], dim=1), *rest)
        optimizer.zero_grad()
        recouple_ic(batch, alpha=0.2, lambda_constraint=1, lambda_ratio=0.1).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return {"seconds": (ends[-1] - ends[WARM_UP - 1]) / UPDATES}


def ours(bfloat16: bool) -> dict[str, float]:
    """The updates of a real run, which is stopped after them."""
    step, ends = loop.train_step, []

    def timed(*arguments):
        loss = step(*arguments)
        ends.append(time.perf_counter())
        if len(ends) == WARM_UP + UPDATES:
            raise KeyboardInterrupt
        return loss

    settings = trainer.ReCouPLeSettings(data=DATA, hidden_size=512, batch_size=256, segment_samples=0, device="cpu")
    if not bfloat16:
        mock.patch("trainer.core.networks.has_fast_bfloat16", lambda device: False).start()
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(loop, "train_step", timed):
        try:
            trainer.train(settings, folder)
        except KeyboardInterrupt:
            if len(ends) < WARM_UP + UPDATES:
                raise
    return {"seconds": (ends[-1] - ends[WARM_UP - 1]) / UPDATES}
