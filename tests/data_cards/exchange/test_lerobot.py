"""LeRobot datasets as people really have them. A frame's grey level says which episode and step it shows."""

import io
import json
from fractions import Fraction

import av
import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from data_cards import ImportSettings, PrefkitError, decode_video, import_source, validate
from data_cards.card.dataset import edit_dataset

TOP, SIDE = "observation.images.top", "observation.images.side"
LENGTHS = (8, 10, 12)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
pytestmark = pytest.mark.usefixtures("no_plots")
both = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def level(number, step):
    return 20 + (70 * number + 16 * step) % 208


def grey(number, step, shape=(32, 32, 3)):
    return np.full(shape, level(number, step), np.uint8)


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


class Source:
    """A dataset in memory, to be changed and then written."""

    def __init__(self, folder, version="v3.0", lengths=LENGTHS, fps=30):
        lengths = lengths if isinstance(lengths, dict) else dict(enumerate(lengths))
        self.folder, self.shared, self.rate, self.pixels = folder, version == "v3.0", fps, "yuv420p"
        self.codec, self.options, self.suffix = "libx264", {"crf": "12", "g": "5", "bf": "2"}, "mp4"
        self.features, self.tasks = {TOP: {"dtype": "video", "shape": [32, 32, 3]}}, ["Lift."]
        self.info = {"codebase_version": version, "fps": fps, "features": self.features, "chunks_size": 2}
        self.levels = {n: [level(n, t) for t in range(length)] for n, length in lengths.items()}
        self.rows = {n: [{} for _ in range(length)] for n, length in lengths.items()}
        self.listed = {n: {} for n in lengths}
        self.add("action", lambda n, t: [n + 0.5, -t])
        self.add("observation.state", lambda n, t: [n, t + 0.25])
        self.add("timestamp", lambda n, t: np.float32(t / fps))
        self.add("episode_index", lambda n, t: n, "int64")
        self.add("frame_index", lambda n, t: t, "int64")
        self.add("task_index", lambda n, t: 0, "int64")

    def add(self, name, value, dtype="float32", **declared):
        for number, rows in self.rows.items():
            for step, row in enumerate(rows):
                row[name] = value(number, step)
        self.features[name] = {"dtype": dtype, "shape": list(np.shape(row[name])) or [1]} | declared
        return self

    def drop(self, *names):
        for holder in (self.features, *(row for rows in self.rows.values() for row in rows)):
            for name in names:
                holder.pop(name, None)
        return self

    def write(self):
        """Two episodes share a v3 file, or a v2 chunk."""
        data, video = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}", "videos/{video_key}/{episode_index}"
        if self.shared:
            data, video = "data/chunk-{chunk_index:03d}/file-{file_index}", "videos/{video_key}/file-{file_index}"
        self.info |= {"data_path": f"{data}.parquet", "video_path": f"{video}.{self.suffix}"}
        totals = {"total_episodes": len(self.rows), "total_frames": sum(map(len, self.rows.values()))}
        self.path("meta/info.json").write_text(json.dumps(totals | self.info))
        cameras, listed, size = [n for n, f in self.features.items() if f["dtype"] == "video"], [], 1 + self.shared
        for index, first in enumerate(range(0, len(self.rows), size)):
            group, shown = list(self.rows)[first : first + size], []
            place = {"chunk_index": index, "file_index": index}
            for n in group:
                entry = {"episode_index": n, "tasks": ["Stale."], "length": len(self.rows[n])}
                times = {"from_timestamp": len(shown) / self.rate}
                times["to_timestamp"] = len(shown := shown + self.levels[n]) / self.rate
                for prefix in ("data", *(f"videos/{camera}" for camera in cameras)) if self.shared else ():
                    entry |= {f"{prefix}/{key}": value for key, value in (place | times).items()}
                listed.append(entry | self.listed[n])
            place |= {"episode_chunk": n // 2, "episode_index": n}
            table = pa.Table.from_pylist([row for n in group for row in self.rows[n]])
            pq.write_table(table, self.path(self.info["data_path"].format(**place)))
            for camera in cameras:
                self.film(self.path(self.info["video_path"].format(video_key=camera, **place)), shown)
        if self.shared:
            pq.write_table(pa.Table.from_pylist(listed), self.path("meta/episodes/chunk-000/file-000.parquet"))
            tasks = {"task_index": range(len(self.tasks)), "__index_level_0__": self.tasks}
            pq.write_table(pa.table(tasks), self.path("meta/tasks.parquet"))
        else:
            tasks = [{"task_index": index, "task": task} for index, task in enumerate(self.tasks)]
            for name, records in {"episodes": listed, "tasks": tasks}.items():
                self.path(f"meta/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return self

    def path(self, name):
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return file

    def film(self, file, levels):
        with av.open(file, "w") as container:
            rate = Fraction(self.rate).limit_denominator(1001)
            stream = container.add_stream(self.codec, rate=rate, options=self.options)
            stream.height, stream.width, stream.pix_fmt = 32, 32, self.pixels
            for value in levels:
                frame = av.VideoFrame.from_ndarray(np.broadcast_to(value, (32, 32, 3)).astype(np.uint8), format="rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())

    def load(self, **settings):
        if not self.folder.exists():
            self.write()
        dataset = import_source(self.folder, self.folder.with_name("out"), ImportSettings(**settings))
        assert validate(dataset) == []
        return dataset


@pytest.fixture
def make(tmp_path):
    return lambda *arguments, **named: Source(tmp_path / "source", *arguments, **named)


def episodes(dataset):
    return dict(sorted((e.attributes["source_index"], e) for s in dataset.splits for e in dataset.episodes(s)))


def sentences(dataset):
    return [dataset.manifest.tasks[episode.task].instruction for episode in episodes(dataset).values()]


def task(dataset):
    return next(iter(dataset.manifest.tasks.values()))


def assert_steps(dataset, steps=None, camera=None):
    """Each episode has the states, actions and frames of these steps of its source."""
    steps = steps or {number: range(length) for number, length in enumerate(LENGTHS)}
    videos = {name: video for split in dataset.splits for name, video in dataset.iter_videos(split, camera)}
    assert list(episodes(dataset)) == list(steps)
    for n, episode in episodes(dataset).items():
        np.testing.assert_array_equal(episode.observations, [[n, t + 0.25] for t in steps[n]])
        np.testing.assert_array_equal(episode.actions, [[n + 0.5, -t] for t in steps[n]])
        shown = decode_video(videos[episode.episode_id]).mean(axis=(1, 2, 3))
        np.testing.assert_allclose(shown, [level(n, t) for t in steps[n]], atol=6)


def assert_refused(source, *causes, **settings):
    with pytest.raises(PrefkitError) as error:
        source.load(**settings)
    assert [cause for cause in causes if cause not in str(error.value)] == [], error.value
    assert not source.folder.with_name("out").exists()


@pytest.mark.slow
@both
@pytest.mark.parametrize("seed", range(4))
def test_whichever_rows_are_kept_each_has_its_own_frame(make, version, seed):
    rng = np.random.default_rng(seed)
    lengths = {int(n): int(rng.integers(6, 25)) for n in np.sort(rng.choice(9, 4, replace=False))}
    source = make(version, lengths, fps=[30, 29.97, 7.5, 50][seed])
    source.options["g"] = str(rng.integers(2, 12))
    steps = {n: np.sort(rng.choice(length, rng.integers(1, length), replace=False)) for n, length in lengths.items()}
    source.rows = {n: [source.rows[n][t] for t in rng.permutation(steps[n])] for n in steps}
    assert_steps(dataset := source.load(), steps)
    assert dataset.manifest.facts.fps == source.rate


@both
def test_a_video_at_twice_the_rate_gives_every_other_frame(make, version):
    source = make(version)
    source.rate, source.levels = 60, {n: [v for own in row for v in (own, 255)] for n, row in source.levels.items()}
    assert_steps(source.load())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "options", "suffix"),
    [
        ("libx264", {"x264-params": "open-gop=1:keyint=4:bframes=3:b-adapt=0:scenecut=0"}, "mp4"),
        ("libx265", {"x265-params": "keyint=4:bframes=3:b-adapt=0:log-level=none:pools=none"}, "mp4"),
        ("libx264", {"g": "2"}, "mkv"),
    ],
)
def test_an_episode_may_start_at_any_frame_of_any_kind_of_video(make, codec, options, suffix):
    source = make(lengths=[length for first in range(5, 9) for length in (first, 3)])
    source.codec, source.options, source.suffix = codec, options | {"crf": "10"}, suffix
    assert_steps(source.load(), {n: range(len(rows)) for n, rows in source.rows.items()})


X264 = "keyint=4:bframes=2:b-adapt=0:scenecut=0"
CODECS = {
    "av1": ("libsvtav1", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}, "mp4"),
    "long av1": ("libsvtav1", {"g": "8", "preset": "12", "svtav1-params": "lp=1"}, "mp4"),
    "b-frames": ("libx264", {"x264-params": X264}, "mp4"),
    "odd timestamps": ("libx264", {"x264-params": X264}, "mkv"),
    "open gop": ("libx264", {"x264-params": f"{X264}:open-gop=1:bframes=3"}, "mp4"),
    "lossless": ("libx264", {"qp": "0"}, "mp4"),
    "hevc": ("libx265", {"x265-params": "log-level=none:pools=none"}, "mp4"),
}


def textured(source, codec):
    """The frames slide over a pattern, so that each rests on its neighbours."""
    source.codec, source.options, source.suffix = CODECS[codec]
    blocks = np.random.default_rng(0).integers(20, size=(8, 8, 1)).repeat(4, 0).repeat(4, 1)
    pattern = blocks - blocks.mean()
    source.levels = {n: [v + np.roll(pattern, t, 1) for t, v in enumerate(row)] for n, row in source.levels.items()}
    return source


def videos(dataset):
    by_id = dict(video for split in dataset.splits for video in dataset.iter_videos(split))
    return {number: by_id[episode.episode_id] for number, episode in episodes(dataset).items()}


def plainly_decoded(file):
    with av.open(file) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def unchanged(source, dataset):
    """The episodes whose frames are, to the bit, those that decoding the source's files from their start gives."""
    frames = iter([frame for file in sorted(source.folder.glob("videos/*/*")) for frame in plainly_decoded(file)])
    own = {number: [next(frames) for _ in levels] for number, levels in source.levels.items()}
    return [number for number, video in videos(dataset).items() if np.array_equal(decode_video(video), own[number])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "kept"),
    [
        *[(codec, [0, 1, 2, 4]) for codec in ("av1", "long av1", "b-frames", "odd timestamps")],
        ("open gop", [2, 4]),
        ("lossless", []),
        ("hevc", []),
    ],
)
def test_an_episode_keeps_its_packets_if_they_stand_alone_and_browsers_play_them(make, codec, kept):
    """The second episode of the first file starts on a keyframe, and that of the next does not."""
    source = textured(make(lengths=[8, 11, 5, 9, 1]), codec)
    assert_steps(dataset := source.load(), {n: range(len(rows)) for n, rows in source.rows.items()})
    assert unchanged(source, dataset) == kept
    for number, video in videos(dataset).items():
        with av.open(io.BytesIO(video)) as container:
            stream, count = container.streams.video[0], len(source.rows[number])
            assert stream.profile in ("Main", "High") and stream.codec_context.pix_fmt == "yuv420p"
            assert stream.codec_context.codec.canonical_name in ("av1", "h264")
            assert [frame.time for frame in container.decode(stream)] == pytest.approx(np.arange(count) / 30)
        for steps in ([count - 1], range(count)[1::3], range(count)[4:7]):
            if steps:
                np.testing.assert_array_equal(decode_video(video, steps), decode_video(video)[list(steps)])
        with pytest.raises(PrefkitError, match=f"{count} frames"):
            decode_video(video, [0, count])


def test_kept_packets_take_the_given_rate_and_a_change_of_frames_encodes_them(make):
    source = textured(make("v2.1"), "b-frames").write()
    slow = source.load(fps=7.5, image_size=32)
    assert unchanged(source, slow) == [0, 1, 2]
    with av.open(io.BytesIO(videos(slow)[0])) as container:
        assert container.duration / 1e6 == pytest.approx(8 / 7.5, abs=0.002)
    turned = import_source(source.folder, source.folder.with_name("turned"), ImportSettings(upside_down=True))
    assert np.abs(decode_video(videos(turned)[0])[:, ::-1] - decode_video(videos(slow)[0]).astype(float)).mean() < 3


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["av1", "b-frames"])
def test_a_video_that_is_damaged_inside_is_refused(make, codec):
    file = max((source := textured(make("v2.1"), codec).write()).folder.glob("videos/*/*"))
    with av.open(file) as container:
        place, size = [(packet.pos, packet.size) for packet in container.demux()][8]
    content = bytearray(file.read_bytes())
    content[place : place + size] = b"\xff" * size
    file.write_bytes(content)
    assert_refused(source, str(file), "episode 2")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_episodes_without_states_are_known_again_in_another_layout(tmp_path, monkeypatch, release):
    old, new = (textured(Source(tmp_path / v, v, [8, 8]), "av1").drop("observation.state") for v in ("v2.1", "v3.0"))
    new.film = lambda file, levels: concatenate(sorted(old.folder.glob("videos/*/*")), file)
    with monkeypatch.context() as patch:
        if release == "0.1.0":  # It encoded every video.
            patch.setattr("data_cards.exchange.formats.lerobot.kept_video", lambda *given: None)
        with edit_dataset(root := old.load().root) as draft:
            draft.manifest.versions["prefkit"] = release
    dataset = import_source(new.write().folder, root, append=True)
    assert sum(len(dataset.episodes(split)) for split in dataset.splits) == 2


def concatenate(files, out):
    """As LeRobot's converter to v3.0 does."""
    out.with_suffix(".txt").write_text("".join(f"file '{file}'\n" for file in files))
    with av.open(out.with_suffix(".txt"), format="concat", options={"safe": "0"}) as parts, av.open(out, "w") as whole:
        stream = whole.add_stream_from_template(parts.streams.video[0], opaque=True)
        for packet in parts.demux():
            if packet.size:
                packet.stream = stream
                whole.mux(packet)


def test_rows_may_repeat_a_frame_or_go_back(make):
    source, order = make(lengths=[12]), [9, 9, 10, 2, 3, 11]
    source.rows[0] = [source.rows[0][t] | {"frame_index": place} for place, t in enumerate(order)]
    assert_steps(source.load(), {0: order})


@pytest.mark.slow
@both
@pytest.mark.parametrize("clock", [lambda n, t: 1.7e9 + t / 30, lambda n, t: t / 33, lambda n, t: 0.0])
def test_a_video_with_a_frame_for_each_row_needs_no_true_timestamps(make, version, clock):
    assert_steps(make(version).add("timestamp", clock).load())


def test_true_timestamps_count_for_more_than_to_timestamp(make):
    source = make(lengths=[8])
    source.rows[0], source.listed[0] = source.rows[0][2:], {f"videos/{TOP}/to_timestamp": 6 / 30}
    assert_steps(source.load(), {0: range(2, 8)})


def test_to_timestamp_may_be_the_time_of_the_last_frame(make):
    source = make()
    source.listed = {n: {f"videos/{TOP}/to_timestamp": last / 30} for n, last in enumerate([7, 17, 11])}
    assert_steps(source.load())


@pytest.mark.parametrize("place", [0, 7])
def test_rows_are_found_in_another_file_than_the_listed_one(make, place):
    source = make()
    source.listed[2] = {"data/chunk_index": place, "data/file_index": place}
    assert_steps(source.load())


def test_an_episode_may_run_over_two_files(make):
    first, second = sorted((source := make().write()).folder.glob("data/*/*"))
    rows = pa.concat_tables(map(pq.read_table, (first, second)))
    pq.write_table(rows[:13], first)
    pq.write_table(rows[13:], second)
    assert_steps(source.load())


def test_the_unfinished_file_of_an_interrupted_recording_is_not_read(make):
    (source := make().write()).path("data/chunk-001/file-2.parquet").write_bytes(b"PAR1")
    assert_steps(source.load())


def test_a_stale_length_is_no_fault_where_no_row_is_lost(make):
    source = make()
    source.listed[1] = {"length": 14}
    assert_steps(source.load())


@both
def test_bookkeeping_need_not_be_declared_nor_a_declared_extra_be_there(make, version, capsys):
    source = make(version).drop("frame_index")
    for name in ("episode_index", "timestamp", "task_index"):
        del source.features[name]
    source.features["observation.effort"] = {"dtype": "float32", "shape": [2]}
    assert_steps(dataset := source.load())
    assert sentences(dataset) == ["Lift."] * 3
    assert "observation.effort" in capsys.readouterr().err


@both
def test_sentences_are_those_of_the_rows_in_their_order(make, version):
    source = make(version).add("task_index", lambda n, t: [t // 4, 1 - t // 5, t // 4 % 2][n], "int64")
    source.tasks = ["Open it.", "Close it."]
    assert sentences(source.load()) == ["Open it. Close it.", "Close it. Open it.", "Open it. Close it. Open it."]


@pytest.mark.parametrize("column", ["task", "__index_level_0__"])
def test_a_sentence_is_looked_up_by_its_task_index(make, column):
    source = make().add("task_index", lambda n, t: n % 2, "int64").write()
    pq.write_table(pa.table({column: ["Odd.", "Even."], "task_index": [1, 0]}), source.path("meta/tasks.parquet"))
    assert sentences(source.load()) == ["Even.", "Odd.", "Even."]


@pytest.mark.parametrize("tasks", [[], [None]])
def test_where_the_table_of_tasks_says_nothing_the_episodes_own_list_is_kept_in_order(make, tasks):
    source = make("v2.1", lengths=[8])
    source.listed[0] = {"tasks": ["Open it.", "Close it.", "valid"]}
    source.tasks = tasks
    assert sentences(source.load()) == ["Open it. Close it."]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "declared"),
    [
        ("image", {"info": {"is_depth_map": True}}),
        ("image", {}),
        ("uint16", {}),
        ("video", {"info": {"video.is_depth_map": True}}),
        ("video", {"video_info": {"video.is_depth_map": True}}),
        ("video", {"info": {"video.pix_fmt": "gray16le"}}),
    ],
)
def test_depth_is_named_as_left_out(make, dtype, declared, capsys):
    depth = np.full((32, 32), 900, np.uint16)
    source = make().add(
        SIDE, lambda n, t: {"image": png(depth), "uint16": depth.tolist()}.get(dtype), dtype, **declared
    )
    assert_steps(dataset := source.load())
    assert dataset.cameras == ["top"]
    assert SIDE in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "cell"),
    [
        ("image", lambda n, t: png(grey(n, t, (32, 32)))),
        ("image", lambda n, t: png(grey(n, t, (33, 31, 4)))),
        ("image", lambda n, t: {"bytes": None, "path": f"images/{n}-{t}.png"}),
        ("image", lambda n, t: {"bytes": None, "path": f"/elsewhere/cups/images/{n}-{t}.png"}),
        ("uint8", lambda n, t: grey(n, t).tolist()),
        ("uint8", lambda n, t: grey(n, t, (3, 32, 32)).tolist()),
    ],
)
def test_a_camera_may_be_in_the_table_or_in_image_files(make, dtype, cell):
    source = make().drop(TOP).add(SIDE, cell, dtype).write()
    for n, t in np.ndindex(3, 12):
        source.path(f"images/{n}-{t}.png").write_bytes(png(grey(n, t))["bytes"])
    assert_steps(source.load())


def test_an_image_outside_the_dataset_is_not_read(make, tmp_path):
    (tmp_path / "other.png").write_bytes(png(grey(0, 0))["bytes"])
    assert_refused(make().add(SIDE, lambda n, t: {"bytes": None, "path": "../other.png"}, "image"), "outside")


@pytest.mark.slow
@both
@pytest.mark.parametrize("spoil", [lambda file: file.unlink(), lambda file: file.write_text(POINTER)])
def test_a_camera_that_is_not_kept_is_not_needed(make, version, spoil):
    source = make(version)
    source.features[SIDE] = source.features[TOP]
    for file in source.write().folder.glob(f"videos/{SIDE}/*"):
        spoil(file)
    assert_refused(source, SIDE)
    assert_steps(source.load(cameras="top"))


def test_actions_in_parts_are_joined_in_the_declared_order(make):
    source = make().drop("action").add("action.wrist", lambda n, t: [n, 0.5], names=["x.pos", "y.pos"])
    dataset = source.add("action.gripper", lambda n, t: t, "int64").load()
    np.testing.assert_array_equal(episodes(dataset)[1].actions, [[1, 0.5, t] for t in range(10)])
    assert task(dataset).action_fields == ["wrist.x.pos", "wrist.y.pos", "gripper.0"]
    assert dataset.manifest.facts.action_space is None


def test_a_whole_action_is_not_joined_with_its_parts(make):
    assert_steps(make().add("action.gripper", lambda n, t: 0.5).load())


def test_an_annotation_is_no_action(make):
    dataset = make().drop("action").add("annotation.human.action.task_description", lambda n, t: 3, "int64").load()
    assert not episodes(dataset)[0].actions.any()


@pytest.mark.parametrize(("value", "sizes"), [(lambda n, t: t % 3, [3]), (lambda n, t: [t % 3, n % 2], [3, 2])])
def test_integer_actions_are_choices(make, value, sizes):
    dataset = make().add("action", value, "int64").load()
    assert dataset.manifest.facts.action_sizes == sizes
    np.testing.assert_array_equal(episodes(dataset)[1].actions, [np.ravel(value(1, t)) for t in range(10)])


def test_a_servos_ticks_are_no_choices(make):
    assert make().add("action", lambda n, t: [90 + t, 180], "int64").load().manifest.facts.action_space is None


def test_what_lerobot_eval_records(make):
    source = make().drop("observation.state").add("agent_pos", lambda n, t: [n, t + 0.25])
    source.add("next.reward", lambda n, t: t / 2).add("next.success", lambda n, t: t > 8, "bool")
    assert_steps(dataset := source.add("next.done", lambda n, t: t == LENGTHS[n] - 1, "bool").load())
    found = episodes(dataset).values()
    assert [(e.success, e.success_step, e.terminated) for e in found] == [(False, None, None), *[(True, 9, None)] * 2]
    assert [e.rewards.sum() for e in found] == [14, 22.5, 33]


def test_droids_reward_and_its_flag_of_a_whole_episode(make):
    source = make().add("reward", lambda n, t: [1.0]).add("is_episode_successful", lambda n, t: n != 1, "bool")
    found = [(e.success, e.success_step, e.rewards.sum()) for e in episodes(source.load()).values()]
    assert found == [(True, None, 8), (False, None, 10), (True, None, 12)]


def test_an_ending_is_known_where_truncation_is_recorded_too(make):
    source = make().add("next.done", lambda n, t: n < 2 and t == LENGTHS[n] - 1, "bool")
    dataset = source.add("next.truncated", lambda n, t: n == 1 and t == 9, "bool").load()
    assert [episode.terminated for episode in episodes(dataset).values()] == [True, False, False]


def test_scalars_flags_and_small_matrices_are_states_and_text_is_not(make, capsys):
    source = make().add("observation.grip", lambda n, t: t / 2).add("observation.touch", lambda n, t: t > 2, "bool")
    source.add("observation.pose", lambda n, t: [[1.0, 2.0], [3.0, t]]).add(
        "observation.note", lambda n, t: "7", "string"
    )
    for file in source.add("progress", lambda n, t: t / 12).write().folder.glob("data/*/*"):
        table = datasets.Dataset(pq.read_table(file)).cast_column(
            "observation.pose", datasets.Array2D((2, 2), "float32")
        )
        pq.write_table(table.data.table, file)
    assert episodes(source.load())[1].observations[3].tolist() == [1, 3.25, 1.5, 1, 1, 2, 3, 3]
    assert "observation.note, progress" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "fields"),
    [
        ([["x", "y"]], ["x", "y"]),
        ({"left": ["x"], "right": ["y"]}, ["x", "y"]),
        ({"y": 1, "x": 0}, ["x", "y"]),
        (["action"], ["action_0", "action_1"]),
        ("action", ["action_0", "action_1"]),
        (None, ["action_0", "action_1"]),
    ],
)
def test_column_names_in_each_of_their_forms(make, names, fields):
    source = make(lengths=[4])
    source.features["action"]["names"] = names
    assert task(source.load()).action_fields == fields


@pytest.mark.parametrize("header", ["license: [", "just words"])
def test_a_damaged_card_does_not_stop_an_import(make, header):
    (source := make().write()).path("README.md").write_text(f"---\n{header}\n---\n")
    assert_steps(source.load())


@both
@pytest.mark.parametrize("pattern", ["meta/episodes*", "meta/tasks*", "data", "videos"])
@pytest.mark.parametrize(("content", "cause"), [(POINTER, "LFS"), ("junk", "Cannot read")])
def test_a_pointer_or_a_damaged_file_is_named(make, version, pattern, content, cause):
    top = next((source := make(version).write()).folder.glob(pattern))
    (file := max(path for path in (top, *top.rglob("*")) if path.is_file())).write_text(content)
    assert_refused(source, str(file), cause, *["episode 2"] if "/" not in pattern and cause != "LFS" else [])


@both
@pytest.mark.parametrize("number", [0, 2])
def test_a_video_that_is_a_frame_short_is_refused_and_lends_no_neighbours_frame(make, version, number):
    source = make(version)
    source.levels[number].pop()
    assert_refused(source, ".mp4", f"step {LENGTHS[number] - 1} of episode {number}")


@both
def test_lost_rows_are_refused(make, version):
    file = max((source := make(version).write()).folder.glob("data/*/*"))
    pq.write_table(pq.read_table(file)[:-1], file)
    assert_refused(source, str(file), "11 rows of episode 2")
    file.unlink()
    assert_refused(source, str(file), "missing", "episode 2")


@pytest.mark.parametrize(
    ("name", "value"), [("action", None), ("action", [1.0]), ("action", [1.0, None]), ("next.success", None)]
)
def test_a_lost_value_is_refused(make, name, value):
    source = make().add("next.success", lambda n, t: False, "bool")
    source.rows[1][4][name] = value
    assert_refused(source, "file-0.parquet", "pisode 1", name)


def test_a_table_without_its_declared_actions_is_refused(make):
    source = make().drop("action")
    source.features["action"] = {"dtype": "float32", "shape": [2]}
    assert_refused(source, "file-0.parquet", "action")


def test_the_state_is_the_robots_own_and_no_other_feature_is(make):
    source = make().add("observation.environment_state", lambda n, t: [t]).add("observation.cube", lambda n, t: [n])
    source.add("observation.state.object_pose", lambda n, t: [n]).add("observation.state.left_arm", lambda n, t: [t])
    assert source.load().manifest.facts.robot_fields == ["state_0", "state_1", "state.left_arm_0"]
