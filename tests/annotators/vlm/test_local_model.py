"""The real SmolVLM-256M-Instruct, in this process."""

import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from annotators.teachers.vlm.local import LocalChat
from annotators.teachers.vlm.prompt import fill
from data_cards import PrefkitError, open_dataset

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_the_manuals_command_labels_a_pair(write, command, manual_commands, journal):
    data = write(name="data/metaworld", instruction="shine <image> <end_of_utterance>")
    (words,) = (words for words in manual_commands("--teacher vlm") if not {"--endpoint", "--dry-run"} & set(words))
    command(*words, "--budget", 1, "--frames", 1, "--max-tokens", 12, "--device", "cpu")
    dataset = open_dataset(data.root)
    (name,) = set(dataset.label_sets) - {"pairs"}
    (pair,), record = dataset.pairs("train", name), dataset.manifest.label_sets[name].settings
    assert (pair.annotator, pair.label) == (f"vlm/{MODEL}", sum(pair.votes) / 2)
    assert re.fullmatch("[0-9a-f]{40}", record["revision"])
    assert [line["asked"] for line in journal(data)] == ["a first", "b first"]


def test_the_model_sees_the_image_and_a_cut_reply_is_known():
    folder = Path(hf_hub_download(MODEL, "config.json")).parent
    chat = LocalChat(MODEL, "cpu", 12)
    message = fill("{clip_a}{clip_b}What colour is this? One word.", "", [Image.new("RGB", (32, 32), "blue")], [])
    reply = chat.reply(message)
    assert ("blue" in reply.text.lower(), reply.cut, reply.revision) == (True, False, folder.name)
    assert LocalChat(str(folder), "cpu", 1).reply(["Count to ten."]).cut


def test_a_folder_is_known_by_its_content_and_must_hold_a_model_that_sees(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    chat = LocalChat(str(tmp_path), "cpu", 4)
    (tmp_path / "model.safetensors").write_text("other weights")
    assert chat.revision != LocalChat(str(tmp_path), "cpu", 4).revision
    with pytest.raises(PrefkitError, match="as a model of images and text"):
        chat.reply(["hello"])
