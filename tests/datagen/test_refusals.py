"""The generators refuse before they spend, and what they advise works."""

import json
import os
import re
import shutil
import tomllib
import tracemalloc
from pathlib import Path

import pytest

from data_cards import PrefkitError, open_dataset
from data_cards.base import limits
from datagen import ManiSkillSettings, MetaWorldSettings, generate_maniskill, generate_metaworld
from datagen.maniskill import generate, vulkan
from datagen.metaworld.tasks import INSTRUCTIONS
from datagen.workers import Job, WorkerPool

ROOT = Path(__file__).resolve().parents[2]
HUGE = 10**12
TINY = "pref-gen metaworld --tasks reach --episodes 2 --eval-episodes 2 --pairs 1 --eval-pairs 1 --workers 1"
TINY += " --segment-length 2 --episode-length 2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generator", "flag", "limit"),
    [
        ("metaworld", "--pairs", limits.PAIRS),
        ("metaworld", "--eval-pairs", limits.PAIRS),
        ("metaworld", "--episodes", limits.EPISODES),
        ("metaworld", "--eval-episodes", limits.EPISODES),
        ("metaworld", "--segment-length", limits.EPISODE_LENGTH),
        ("metaworld", "--episode-length", limits.EPISODE_LENGTH),
        ("metaworld", "--disturbance", limits.NOISE),
        ("metaworld", "--noise", limits.NOISE),
        ("metaworld", "--seed", limits.SEED),
        ("metaworld", "--workers", limits.WORKERS),
        ("maniskill", "--pairs", limits.PLANNED_PAIRS),
        ("maniskill", "--eval-pairs", limits.PLANNED_PAIRS),
        ("maniskill", "--image-size", limits.IMAGE_SIZE),
        ("maniskill", "--workers", limits.WORKERS),
    ],
)
def test_a_huge_number_is_refused_by_its_flag_and_limit(generator, flag, limit, capped, tmp_path):
    assert re.search(f"{flag} .* {limit:,}", capped("pref-gen", generator, flag, HUGE))
    assert not list(tmp_path.iterdir())


def test_pairs_that_need_too_many_episodes_are_refused():
    with pytest.raises(PrefkitError, match=r"--episodes.*1,000,000.*--pairs"):
        MetaWorldSettings(comparisons="sparse", pairs=limits.PAIRS, segment_length=250)


def test_a_noise_that_float32_cannot_hold_is_refused():
    with pytest.raises(PrefkitError, match="--noise"):
        MetaWorldSettings(behavior="homogeneous", noise="1e-60")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (generate_metaworld, MetaWorldSettings(tasks=INSTRUCTIONS, episodes=limits.EPISODES, pairs=limits.PAIRS)),
        (generate_maniskill, ManiSkillSettings(tasks="pick", pairs=limits.PLANNED_PAIRS, obs="state")),
    ],
)
def test_counts_at_their_limits_reach_the_first_job_in_little_memory(make, settings, monkeypatch, tmp_path):
    def stop(pool, jobs):
        raise PrefkitError(f"peak {tracemalloc.get_traced_memory()[1]}")

    monkeypatch.setattr(WorkerPool, "run", stop)
    tracemalloc.start()
    try:
        with pytest.raises(PrefkitError, match="peak") as stopped:
            make(settings, tmp_path / "data")
    finally:
        tracemalloc.stop()
    assert int(str(stopped.value).split()[1]) < 100e6


def test_many_workers_start_few_processes(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    with WorkerPool(limits.WORKERS) as pool:
        assert len(set(pool.map([Job("pid", os.getpid, ()) for _ in range(6)]))) == limits.WORKERS_PER_CORE


@pytest.mark.parametrize(("out", "cause"), [("notes.txt/data", "notes.txt/data"), (".", "notes.txt")])
def test_a_bad_folder_is_refused_before_a_driver_or_a_policy_is_loaded(out, cause, command, monkeypatch, tmp_path):
    (tmp_path / "notes.txt").write_text("")
    monkeypatch.setattr(generate, "find_driver", lambda fetch: pytest.fail("a driver was looked for"))
    assert cause in command("pref-gen", "maniskill", "--out", out, fails=True)
    assert cause in command("pref-gen", "metaworld", "--policy", "absent:act", "--out", out, fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "flag"),
    [
        ("--tasks push --reason-temperature 2", "--reasons"),
        ("--tasks push --reason-fraction 0.5", "--reasons"),
        ("--segment-length 3", "--episode-length"),
        ("--eval-pairs 3", "--eval-episodes"),
        ("--holdout push --pairs 2 --eval-pairs 6 --eval-episodes 4", "--episodes"),
        ("--noise 0.2", "--behavior"),
        ("--noise 0.2,0.1 --behavior homogeneous", "--behavior"),
    ],
)
def test_an_advised_flag_mends_the_command(mistake, flag, command, follow, tmp_path):
    refused = f"{TINY} {mistake}".split()
    follow(command(*refused, fails=True), flag, *refused)
    assert open_dataset(tmp_path / "data/metaworld").pairs()


@pytest.mark.slow
def test_other_settings_are_replaced_as_advised(command, follow, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1/dataset", tmp_path / "data/metaworld")
    follow(command(*TINY.split(), fails=True), "--overwrite", *TINY.split())
    assert open_dataset(tmp_path / "data/metaworld").tasks() == ["reach"]


@pytest.mark.slow
def test_without_a_driver_the_advised_state_data_is_made(command, follow, monkeypatch, tmp_path):
    monkeypatch.setattr(vulkan, "installed_driver", lambda: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    vulkan.find_driver.cache_clear()
    refused = ["pref-gen", "maniskill", "--tasks", "pick", "--pairs", 1, "--eval-pairs", 1, "--no-fetch-driver"]
    follow(command(*refused, fails=True), "--obs", *refused, more="--workers 1")
    assert len(open_dataset(tmp_path / "data/maniskill").pairs()) == 1


def test_validate_shows_all_problems_as_advised(command, cli, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1/dataset", tmp_path / "data")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"] |= {f"assets/{number}.png": {"sha256": "0", "size": 1} for number in range(25)}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (flag,) = re.findall(r"Add (--\w+)", command("pref-gen", "validate", "data", fails=True))
    assert command.notices.count("is missing") == 20
    assert len(json.loads(cli("pref-gen", "validate", "data", flag, fails=True).stdout)["problems"]) == 25


def test_advised_extras_exist():
    sources = "".join(path.read_text() for path in (ROOT / "datagen").rglob("*.py"))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"pip install '\.\[(\w+)\]'", sources)) == {"maniskill", "ray"} <= set(extras)
