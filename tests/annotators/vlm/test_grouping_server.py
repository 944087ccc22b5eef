"""Grouping reasons by a chat server."""

import itertools
import json

import numpy as np
import pytest

from annotators import group_reasons
from data_cards import Episode, Pair, PrefkitError, open_dataset, write_dataset


def test_groups_that_were_paid_for_outlast_a_bad_reply(server, tmp_path):
    episodes = [
        Episode(task="t", policy="p", observations=np.full((3, 1), n), actions=np.ones((2, 1))) for n in range(8)
    ]
    same = {"task": "t", "instruction": "do it", "start_a": 0, "start_b": 0, "length": 2, "label": 0, "annotator": "x"}
    pairs = [
        Pair(episode_a=a.episode_id, episode_b=b.episode_id, reason=f'"{"slow" if n % 2 else "fast"}"\n{n}', **same)
        for n, (a, b) in enumerate(itertools.combinations(episodes, 2))
    ]
    root = write_dataset(tmp_path / "data", {"train": episodes}, pairs).root

    def answer(call):
        asked = json.loads(call.text.splitlines()[-1])
        assert {each["winner"] for each in asked.values()} == {"b"}
        groups = {
            n: {"more": "", "less": "", "less" if "slow" in e["text"] else "more": "Speed"} for n, e in asked.items()
        }
        return '{"1": {}}' if call.number == 2 else f"```json\n{json.dumps(groups)}\n```"

    server.answer = answer
    with pytest.raises(PrefkitError, match="--model"):
        group_reasons(root, "pairs", endpoint=server.url, model="seer")
    found = group_reasons(root, "pairs", endpoint=server.url, model="seer")
    assert {r.text: r.aspects for r in found} == {p.reason: {"speed": -1 if "slow" in p.reason else 1} for p in pairs}
    assert (len(server.calls), "these: speed" in server.calls[-1].text) == (3, True)
    assert {group.by for group in open_dataset(root).manifest.reason_groups.values()} == {"seer"}
    assert server.url not in (root / "manifest.json").read_text()
