"""The processor time that it takes to draw and encode a Meta-World pair for the labelling page.

python benchmarks/labelling_clips.py data/metaworld
"""

import sys
import time
from statistics import fmean

from annotators.segments import query_of
from data_cards import open_dataset
from data_cards.store.video import encode_video
from datagen import MetaWorldRenderer

PAIRS = 3


def main() -> None:
    dataset, render = open_dataset(sys.argv[1]), MetaWorldRenderer()
    task = dataset.tasks("train")[0]
    episodes = {episode.episode_id: episode for episode in dataset.episodes(tasks=[task])}
    seconds, sizes = [], []
    for pair in dataset.pairs(tasks=[task])[: PAIRS + 1]:
        began = time.process_time()
        clips = [encode_video(render(segment)) for segment in query_of(pair, episodes, dataset.manifest.tasks[task])]
        seconds.append(time.process_time() - began)
        sizes.append(sum(map(len, clips)))
    render.close()
    print(f"first pair {seconds[0]:.2f} s, later pairs {fmean(seconds[1:]):.2f} s and {fmean(sizes) / 1e3:.0f} kB each")


if __name__ == "__main__":
    main()
