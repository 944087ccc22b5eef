"""The card's picture: a winning and a losing episode, and their swapped twins."""

import io
from itertools import islice

import numpy as np
from matplotlib.figure import Figure

from data_cards.store.reader import Dataset
from data_cards.store.video import decode_video

_FRAMES = 5
_SIZES = {"large": "larger", "small": "smaller"}


def pair_picture(dataset: Dataset) -> bytes:
    """A PNG of the first validation pair that has a twin, if any has, from the stored videos."""
    splits = [split for split in ("validation", "test_swapped") if split in dataset.splits]
    figure = Figure(figsize=(9, 3.55 * len(splits) + 0.4), layout="constrained")
    first = dataset.pairs(splits[-1])[0]
    figure.suptitle(f'Task: "{first.instruction}"')
    rows = iter(figure.subplots(2 * len(splits), 1))
    for split in splits:
        pair = dataset.pairs(split, tasks=[first.task])[0]
        winner = pair.episode_a if pair.label > 0.5 else pair.episode_b
        both = zip(dataset.iter_episodes(split, arrays=()), dataset.iter_videos(split), strict=True)
        for episode, (_, video) in islice((each for each in both if each[0].task == first.task), 2):
            steps = np.linspace(0, len(episode), _FRAMES).round().astype(int).tolist()
            frames = np.pad(decode_video(video, steps), [(0, 0), (0, 0), (1, 1), (0, 0)], constant_values=255)
            axes = next(rows)
            axes.imshow(np.concatenate(frames, axis=1))
            verdict = (
                f"{'wins' if episode.episode_id == winner else 'loses'}: {_SIZES[episode.attributes['target']]} one"
            )
            axes.set(xticks=[], yticks=[], ylabel=f"{split}\n{verdict}", frame_on=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100, metadata={"Software": None})
    return png.getvalue()
