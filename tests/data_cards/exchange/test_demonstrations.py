"""HDF5 files in robomimic's and ManiSkill's layouts, and imitation's rollouts, each as its own writer lays it out."""

import json

import h5py
import numpy as np
import pytest

from data_cards import ImportSettings, PrefkitError, decode_video, import_source, open_dataset, validate

pytestmark = pytest.mark.usefixtures("no_plots")
LIBERO = {"macros_image_convention": "opengl", "problem_info": json.dumps({"language_instruction": '"lift it"'})}


def walk(seed, steps=8):
    """Positions before and after each action, which is their change."""
    actions = np.random.default_rng(seed).normal(size=(steps, 2))
    return np.vstack([[0, 0], actions.cumsum(axis=0)]), actions


def write(path, groups, attributes=None):
    """A key that begins with @ is an attribute."""
    with h5py.File(path, "w") as file:
        for name, members in groups.items():
            group = file.require_group(name)
            for key, value in members.items():
                (group.attrs if key[0] == "@" else group)[key.removeprefix("@")] = value
        if attributes:
            file["data"].attrs.update(attributes)
    return path


@pytest.fixture
def demos(tmp_path):
    def bring(members, attributes=None, valid=None, **settings):
        groups = {f"data/demo_{number}": demo for number, demo in enumerate(members)}
        if valid:
            groups["mask"] = {"valid": np.array([f"demo_{number}" for number in valid], "S")}
        source = write(tmp_path / "in.hdf5", groups, attributes)
        dataset = import_source(source, tmp_path / "data", ImportSettings(**settings))
        assert validate(dataset) == []
        return dataset

    return bring


def plain(seed, **more):
    positions, actions = walk(seed)
    return {"obs/joint": positions[:-1], "actions": actions} | more


def numbers(dataset, split):
    return [episode.attributes["source_index"] for episode in dataset.episodes(split)]


def first_frames(dataset, camera=None):
    return decode_video(next(dataset.iter_videos("train", camera))[1])


@pytest.mark.parametrize(
    ("after", "attributes", "with_states"),
    [(True, LIBERO, True), (True, LIBERO, False), (True, {}, True), (False, {}, True), (False, LIBERO, True)],
)
def test_each_of_liberos_observations_comes_before_its_action(demos, after, attributes, with_states):
    """LIBERO stores the observation after each action, and OpenVLA's regenerated files the one before."""
    (positions, actions), rows = walk(0), slice(1, None) if after else slice(-1)
    greys = np.broadcast_to(np.arange(20, 200, 20, dtype=np.uint8)[:, None, None, None], (9, 32, 32, 3))
    demo = {"obs/joint_states": positions[rows], "obs/agentview_rgb": greys[rows], "actions": actions}
    demo["rewards"] = (np.arange(8) == 7).astype(np.uint8)
    if with_states:
        demo["states"] = np.c_[np.arange(8) / 20, positions[:-1], np.ones((8, 3))]
    dataset = demos([demo], attributes)
    (episode,) = dataset.episodes()
    np.testing.assert_allclose(np.diff(episode.observations, axis=0), episode.actions[:7], atol=1e-5)
    np.testing.assert_allclose(first_frames(dataset)[:, 0, 0, 0], greys[rows, 0, 0, 0].astype(int), atol=4)
    assert episode.rewards.tolist() == [0] * (6 if after else 7) + [1]
    assert dataset.manifest.tasks[episode.task].instruction == ("lift it" if attributes else "in")


@pytest.mark.parametrize(
    ("attributes", "flags", "top"),
    [
        (LIBERO, [], 220),
        (LIBERO, ["--upside-down"], 220),
        (LIBERO, ["--no-upside-down"], 30),
        ({}, ["--upside-down"], 220),
    ],
)
def test_frames_are_turned_upright_once(command, tmp_path, attributes, flags, top):
    frames = np.full((8, 32, 32, 3), 30, np.uint8)
    frames[:, 16:] = 220
    write(tmp_path / "in.hdf5", {"data/demo_0": plain(0) | {"obs/agentview_rgb": frames}}, attributes)
    command("pref-gen", "import", "in.hdf5", "--out", "data", *flags)
    assert first_frames(open_dataset(tmp_path / "data"))[:, :12].mean() == pytest.approx(top, abs=4)


def test_robocasa_has_a_sentence_for_each_demo_and_stores_the_reward_before_each_action(demos):
    sentences = ["open the left door", "open the right door", "open the left door"]
    members = [plain(n, **{"@ep_meta": json.dumps({"lang": s, "cam_configs": {}})}) for n, s in enumerate(sentences)]
    dataset = demos([demo | {"rewards": demo["obs/joint"][:, 0]} for demo in members])
    assert [dataset.manifest.tasks[episode.task].instruction for episode in dataset.episodes()] == sentences
    for episode in dataset.episodes():
        np.testing.assert_array_equal(episode.rewards, episode.observations[1:, 0])
        np.testing.assert_allclose(np.diff(episode.observations, axis=0), episode.actions, atol=1e-5)


def test_isaac_lab_keeps_success_seeds_and_rate_and_its_states_follow_their_actions(demos):
    def demo(seed):
        positions, actions = walk(seed)
        states = {"initial_state/robot/joint": positions[:1], "states/robot/joint": positions[1:]}
        return states | {"actions": actions, "@success": seed != 1, "@seed": seed}

    arguments = {"env_name": "/home/alice/Toy-v0", "sim_args": {"dt": 0.01, "decimation": 2}}
    dataset = demos(map(demo, range(3)), {"env_args": json.dumps(arguments)})
    assert [(e.success, e.seed) for e in dataset.episodes()] == [(True, 0), (False, 1), (True, 2)]
    np.testing.assert_allclose(dataset.episodes()[1].observations, walk(1)[0], rtol=1e-6)
    assert dataset.manifest.facts.fps == 50 and "alice" not in dataset.manifest.model_dump_json()


def test_matrices_are_states_and_any_layout_of_bytes_a_camera_but_depth_is_neither(demos, capsys):
    poses, colour = np.arange(8 * 16).reshape(8, 4, 4), np.broadcast_to(np.uint8([200, 100, 30]), (8, 32, 48, 3))
    seen = {"pose": poses, "first": colour.transpose(0, 3, 1, 2), "grey": colour[..., :1], "top_depth": colour[..., :1]}
    seen["cloud"] = np.zeros((8, 1024, 3))
    dataset = demos([{f"obs/{name}": rows for name, rows in seen.items()} | {"actions": walk(0)[1]}])
    np.testing.assert_array_equal(dataset.episodes()[0].observations, poses.reshape(8, 16))
    assert dataset.cameras == ["first", "grey"] and "cloud, top_depth" in capsys.readouterr().err
    np.testing.assert_allclose(first_frames(dataset, "first"), colour.astype(int), atol=4)
    np.testing.assert_allclose(first_frames(dataset, "grey"), 200, atol=4)


def test_a_camera_that_is_left_out_may_be_faulty(demos):
    frames = np.zeros((8, 32, 32, 3), np.uint8)
    members = [plain(0) | {"obs/top": frames, "obs/wrist": frames[:3]}, plain(1) | {"obs/top": frames}]
    assert demos(members, cameras="top").cameras == ["top"]


@pytest.mark.parametrize(("scale", "sizes"), [(1, [3, 2]), (90, None)])
def test_small_integer_actions_are_choices_and_degrees_are_not(demos, scale, sizes):
    actions = np.c_[np.arange(8) % 3, np.arange(8) % 2] * scale
    dataset = demos([plain(0, actions=actions)])
    assert dataset.manifest.facts.action_sizes == sizes
    np.testing.assert_array_equal(dataset.episodes()[0].actions, actions)


def test_a_demo_and_its_copy_share_a_split(demos):
    dataset = demos([plain(number % 12) for number in range(24)], validation_fraction=0.5)
    held = set(numbers(dataset, "validation"))
    assert 0 < len(held) < 24 and held == {(number + 12) % 24 for number in held}


def test_a_copy_in_the_sources_own_validation_set_goes_to_train(demos):
    assert numbers(demos([plain(number % 5) for number in range(6)], valid=[3, 4, 5]), "validation") == [3, 4]


def test_recordings_of_nothing_but_frames_are_told_apart_by_those(demos):
    members = [{"obs/top": np.full((4, 32, 32, 3), 20 * (number % 12), np.uint8)} for number in range(24)]
    held = set(numbers(demos(members, validation_fraction=0.5), "validation"))
    assert 0 < len(held) < 24 and held == {(number + 12) % 24 for number in held}


def test_a_tiny_import_keeps_episodes_to_train_on_and_says_that_none_validate(demos, capsys):
    assert demos([plain(number) for number in range(6)], validation_fraction=0.99).splits == ["train"]
    assert "0 of the 6 episodes" in capsys.readouterr().err


def maniskill(folder, trajectories, listed):
    episodes = [{"episode_id": number, "control_mode": "pd_joint_delta_pos"} | more for number, more in listed.items()]
    (folder / "in.json").write_text(json.dumps({"env_info": {"env_id": "Toy-v1"}, "episodes": episodes}))
    return write(folder / "in.h5", {f"traj_{number}": members for number, members in enumerate(trajectories)})


def test_maniskill_2_and_lists_of_seeds(tmp_path):
    members = [{"env_states": walk(n)[0], "actions": walk(n)[1], "success": np.arange(8) > 4 * n} for n in range(3)]
    listed = {0: {"episode_seed": [7]}, 1: {"episode_seed": [7, 8]}, 2: {"episode_seed": 9}, 3: {"elapsed_steps": 0}}
    episodes = import_source(maniskill(tmp_path, members, listed), tmp_path / "data").episodes()
    assert [(e.seed, e.success_step, e.terminated) for e in episodes] == [
        (7, 1, None),
        (None, 5, None),
        (9, None, None),
    ]
    np.testing.assert_allclose(episodes[2].observations, walk(2)[0], rtol=1e-6)


def test_maniskills_agents_act_side_by_side_and_its_list_says_which_episodes_count(tmp_path):
    positions, actions = walk(0)
    members = [{"obs": positions, "actions/left": actions, "actions/right": actions[:, 0] + 1}] * 2
    modes = {"control_mode": {"left": "pd_joint_pos", "right": "pd_joint_pos"}}
    dataset = import_source(maniskill(tmp_path, members, {1: modes}), tmp_path / "data")
    assert numbers(dataset, "train") == [1]
    assert dataset.manifest.tasks["toy-v1"].action_fields == ["left_0", "left_1", "right_0"]
    np.testing.assert_allclose(dataset.episodes()[0].actions, np.c_[actions, actions[:, 0] + 1], rtol=1e-6)
    with pytest.raises(PrefkitError, match=r"episode 2 of .*in\.h5"):
        import_source(maniskill(tmp_path, members, {0: {}, 2: {}}), tmp_path / "other")


def test_imitations_rollouts_are_cut_into_episodes_and_their_pickles_are_not_read(tmp_path):
    walks = [walk(seed, steps) for seed, steps in enumerate((8, 10, 12))]
    arrays = {"obs": np.vstack([w[0] for w in walks]), "acts": np.arange(30) % 3, "rews": np.arange(30.0)}
    arrays |= {"indices": [8, 18], "terminal": [True, True, False], "infos": np.array([{}] * 30)}
    np.savez(tmp_path / "in.npz", **arrays)
    dataset = import_source(tmp_path / "in.npz", tmp_path / "data", ImportSettings(task="t"))
    for episode, (positions, _), start in zip(dataset.episodes(), walks, (0, 8, 18), strict=True):
        np.testing.assert_allclose(episode.observations, positions, rtol=1e-6)
        np.testing.assert_array_equal(episode.rewards, np.arange(len(positions) - 1) + start)
        np.testing.assert_array_equal(episode.actions[:, 0], episode.rewards % 3)
    assert dataset.manifest.facts.discrete_actions == 3
    np.savez(tmp_path / "in.npz", **arrays | {"obs": arrays["obs"][:30]})
    with pytest.raises(PrefkitError, match=r"in\.npz has 30 obs"):
        import_source(tmp_path / "in.npz", tmp_path / "other")


def test_liberos_environment_alone_says_that_observations_follow_actions(demos):
    positions, actions = walk(0)
    attributes = {"env_args": json.dumps({"env_name": "Libero_Kitchen_Tabletop_Manipulation"})}
    (episode,) = demos([{"obs/ee_states": positions[1:], "actions": actions}], attributes).episodes()
    np.testing.assert_allclose(np.diff(episode.observations, axis=0), episode.actions, atol=1e-5)


@pytest.mark.parametrize("after", [True, False])
def test_an_old_import_that_is_out_of_line_is_found_by_its_steps_and_takes_no_more(demos, tmp_path, after):
    rows = slice(1, None) if after else slice(-1)
    root = demos([{"obs/ee_states": at[rows], "actions": acts} for at, acts in map(walk, range(4))]).root
    manifest = json.loads((root / "manifest.json").read_text())
    manifest["versions"]["prefkit"] = "0.1.0"
    (root / "manifest.json").write_text(json.dumps(manifest))
    assert ["LIBERO" in problem for problem in validate(root)] == ([True] if after else [])
    if after:
        with pytest.raises(PrefkitError, match="LIBERO"):
            import_source(tmp_path / "in.hdf5", root, append=True)


@pytest.mark.parametrize(("values", "choices"), [([1000, 3000, 2048], None), ([0, 180, 7], None), ([1, 2, 1], 3)])
def test_one_column_of_integers_is_discrete_only_if_they_are_small(demos, capsys, values, choices):
    dataset = demos([{"obs/joint": np.eye(3), "actions": np.array(values)[:, None]}])
    assert dataset.manifest.facts.discrete_actions == choices
    assert ("--absolute-actions" in capsys.readouterr().err) == bool(choices)
