"""``pref-train score --report``, opened from its file in a real browser."""

import json
import runpy
import shlex
from pathlib import Path

import pytest
from playwright.sync_api import expect

import annotators
import trainer
from data_cards import ImportSettings, import_source

pytestmark = pytest.mark.slow
browser, tab = map(
    runpy.run_path(str(Path(__file__).parents[2] / "annotators/page/conftest.py")).get, ("browser", "tab")
)
TEXT = "</p><script>document.title = 'run'</script><img src=x> & \"é\" {{ 1 + 1 }}"


@pytest.fixture(scope="module")
def run(recordings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "Ana's <b>LIST"
    source = recordings.lerobot(folder / "source", "v3.0")
    dataset = import_source(source, folder / "data", ImportSettings(instruction=TEXT))
    grades = [{"episode_index": number, "grade": 1 + number % 5, "reason": TEXT} for number in range(12)]
    (folder / "grades.json").write_text(json.dumps(grades))
    annotators.import_labels(dataset, "me", folder / "grades.json")
    settings = trainer.BTSettings(data=str(dataset.root), labels="me", inputs="state", steps=1, folds=0, hidden_size=8)
    return trainer.train(settings, folder / "run")


def test_episodes_play_from_worst_to_best_and_the_ticked_ones_go_to_curate(run, recordings, tab, command, tmp_path):
    command("pref-train", "score", run, "--report", "report.html")
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(address := (tmp_path / "report.html").as_uri())
    order = sorted((each.source_index for each in reversed(trainer.score_episodes(run))), key=lambda n: n % 5)
    expect(tab.locator("article b")).to_have_text([f"Episode {number}" for number in order])
    expect(tab.locator(".doubtful")).to_contain_text(run.metrics["verdict"])
    expect(tab.locator("h2")).to_have_text(TEXT)
    expect(tab.locator("article").first.locator("p").last).to_have_text(f"me: grade {1 + order[0] % 5}, “{TEXT}”")
    assert tab.locator("script").count() == 1 and tab.locator("img").count() == 0
    for place in (0, 11):
        (video := tab.locator("video").nth(place)).scroll_into_view_if_needed()
        expect(video).to_have_js_property("readyState", 4)
        green, seconds = video.evaluate("""video => {
            const pen = document.createElement("canvas").getContext("2d");
            pen.drawImage(video, 0, 0);
            return [pen.getImageData(4, 4, 1, 1).data[1], video.duration];
        }""")
        assert green == pytest.approx(30 + 17 * order[place], abs=8)
        assert seconds == pytest.approx(recordings.length(order[place]) / 30, abs=0.01)
    assert not tab.locator("video").first.get_attribute("src")

    tab.click("#worst")
    by_share = trainer.curate(run, keep=0.7, anyway=True).exclude_episodes
    expect(tab.locator("#list")).to_have_value(",".join(map(str, by_share)))
    tab.click("#clear")
    for number in (10, 2):
        tab.check(f"article input[value='{number}']")
    assert shlex.split(tab.input_value("#lerobot")) == ["--dataset.exclude_episodes=[2,10]"]
    done = json.loads(command(*shlex.split(tab.input_value("#curate")), "--anyway", "--json"))
    assert done["exclude_episodes"] == [2, 10]
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_only_an_earlier_report_is_replaced(run, command, tmp_path):
    for _ in range(2):
        command("pref-train", "score", run, "--report", "report.html")
    (tmp_path / "mine.html").write_text("<!doctype html>\nmine")
    for flags in ("--report mine.html", "--report new.csv --out new.csv", "--report ."):
        assert "--report" in command("pref-train", "score", run, *flags.split(), fails=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.html", "report.html", "scores.csv"]


def test_without_video_there_are_curves_and_the_comparisons(robot, tab, tmp_path):
    dataset = robot.write(tasks={"one": ("first", 3), "two": ("second", 3)}, reasons=("it is <i>near",))
    run = trainer.train(trainer.BTSettings(data=str(dataset.root), steps=1, folds=0, hidden_size=8), tmp_path / "run")
    worst = trainer.score_episodes(run, report=tmp_path / "report.html")[55].episode_id
    tab.goto((tmp_path / "report.html").as_uri())
    expect(tab.locator("h2")).to_have_text(["first", "second"])
    assert [tab.locator(part).count() for part in ("polyline", "video", "#curate", "#lerobot")] == [112, 0, 0, 0]
    pairs = [pair for split in dataset.splits for pair in dataset.pairs(split)]
    wins = sum(worst == (pair.episode_a if pair.label else pair.episode_b) for pair in pairs)
    first = tab.locator("article").first
    for text in (worst, f"pairs: won {wins}" if wins else "lost", "it is <i>near"):
        expect(first).to_contain_text(text)
    episode = next(e for split in dataset.splits for e in dataset.episodes(split) if e.episode_id == worst)
    rewards = trainer.load_reward(run).rewards(episode.observations, episode.actions, "one")
    heights = [-float(point.split(",")[1]) for point in first.locator("polyline").get_attribute("points").split()]
    assert len(heights) == 12 and (heights[rewards.argmax()], heights[rewards.argmin()]) == (max(heights), min(heights))
