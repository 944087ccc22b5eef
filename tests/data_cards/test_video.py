import io
import os
import subprocess
import sys

import av
import numpy as np
import pytest

from data_cards import PrefkitError, decode_video, encode_video


def moving_square(count=12):
    frames = np.full((count, 32, 48, 3), 100, np.uint8)
    for step, frame in enumerate(frames):
        frame[8:16, 2 * step : 2 * step + 8] = (220, 20, 20)
    return frames


def test_each_frame_comes_back_in_its_place_and_colour():
    frames = moving_square()
    decoded = decode_video(encode_video(frames))
    errors = np.abs(decoded[:, None].astype(float) - frames[None]).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(len(frames)))
    assert errors.diagonal().max() < 3


def test_the_same_frames_give_the_same_bytes_whatever_new_memory_holds(tmp_path):
    blocks = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    np.save(tmp_path / "frames.npy", np.stack([np.roll(blocks, (step, -step), (0, 1)) for step in range(40)]))
    script = "import numpy, data_cards; print(data_cards.encode_video(numpy.load('frames.npy')))"
    fillings = [os.environ | {"MALLOC_PERTURB_": str(byte)} for byte in (1, 255)]  # A setting of glibc's.
    assert len({subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=e) for e in fillings}) == 1


def test_chosen_steps_come_in_the_order_asked():
    video = encode_video(moving_square())
    np.testing.assert_array_equal(decode_video(video, [7, 0, 7, 11]), decode_video(video)[[7, 0, 7, 11]])


def test_the_bytes_are_reproducible_and_of_a_kind_that_browsers_play():
    video = encode_video(moving_square())
    assert video == encode_video(moving_square())
    with av.open(io.BytesIO(video)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")


@pytest.mark.parametrize("frames", [moving_square() / 255, moving_square()[0], moving_square(0)])
def test_frames_that_cannot_be_stored_are_refused(frames):
    with pytest.raises(PrefkitError):
        encode_video(frames)


def test_a_damaged_or_short_video_is_refused():
    video = encode_video(moving_square())
    with pytest.raises(PrefkitError, match="video"):
        decode_video(video[:200])
    with pytest.raises(PrefkitError, match="12 frames"):
        decode_video(video, [12])


@pytest.mark.parametrize("fps", [30.0, 29.97, 30000 / 1001, np.float32(12.5), np.int64(10)])
def test_any_frame_rate_is_kept(fps):
    with av.open(io.BytesIO(encode_video(moving_square(), fps=fps))) as container:
        assert float(container.streams.video[0].average_rate) == pytest.approx(fps, rel=1e-7)
        assert sum(1 for _ in container.decode(video=0)) == 12


@pytest.mark.parametrize("fps", [0, -1, float("nan"), 1e9, "30"])
def test_a_senseless_frame_rate_is_refused(fps):
    with pytest.raises(PrefkitError, match=r"fps.*1000"):
        encode_video(moving_square(), fps=fps)


@pytest.mark.parametrize(("height", "width"), [(31, 48), (32, 47), (31, 47), (1, 1)])
def test_an_odd_size_comes_back_as_it_was(height, width):
    frames = moving_square()[:, :height, :width]
    decoded = decode_video(encode_video(frames))
    assert decoded.shape == frames.shape and np.abs(decoded - frames.astype(float)).mean() < 3
