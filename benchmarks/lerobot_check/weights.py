"""Run by LeRobot's Python. For each finished ``lerobot-train`` run: its episodes, and the weight of every frame."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from lerobot.configs.train import TrainPipelineConfig
from lerobot.datasets.factory import make_dataset
from lerobot.policies import factory  # noqa: F401  It registers the policies' configs.
from lerobot.utils.sample_weighting import make_sample_weighter


def frame_weights(config: TrainPipelineConfig) -> dict[int, list[float]]:
    dataset, policy = make_dataset(config), SimpleNamespace(config=config.policy)
    weighter, found = make_sample_weighter(config.sample_weighting, policy, torch.device("cpu"), dataset), {}
    for number in dataset.episodes or range(dataset.num_episodes):
        listed = dataset.meta.episodes[number]
        frames = torch.arange(listed["dataset_from_index"], listed["dataset_to_index"])
        found[number] = weighter.compute_batch_weights({"index": frames})[0].tolist() if weighter else []
    return found


results = {}
for run in sys.argv[2:]:
    config = TrainPipelineConfig.from_pretrained(Path(run, "checkpoints/last/pretrained_model"))
    results[run] = {"trained": frame_weights(config)}
    config.dataset.exclude_episodes = None
    results[run]["all"] = frame_weights(config)
Path(sys.argv[1]).write_text(json.dumps(results))
