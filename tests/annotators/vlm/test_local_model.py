"""The real SmolVLM-256M-Instruct, and tiny Qwen-VL models with random weights, in this process."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from annotators import AnnotateSettings, annotate
from annotators.teachers.vlm.local import LocalChat
from annotators.teachers.vlm.messages import fill
from data_cards import PrefkitError, open_dataset

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.fixture(params=["Qwen2VLImageProcessor", "Qwen2VLImageProcessorFast"])
def qwen(tmp_path, request):
    """A folder laid out as Qwen2.5-VL's repository is, without weights."""
    import tokenizers
    import transformers

    folder = tmp_path / "qwen"
    special = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    words = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = transformers.Qwen2Tokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[])
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(folder)
    text = {"vocab_size": len(words), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 500}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
    text |= {"bos_token_id": 0, "eos_token_id": 0}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    ids = {"vision_start_token_id": 1, "vision_end_token_id": 2, "image_token_id": 3, "video_token_id": 4}
    transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids).save_pretrained(folder)
    kinds = {"image_processor_type": request.param, "processor_class": "Qwen2_5_VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(kinds | {"min_pixels": 3136, "max_pixels": 12845056}))
    template = (
        "{% for part in messages[0].content %}{% if part.type == 'image' %}"
        "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}"
    )
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return folder


@pytest.mark.slow
def test_qwen_vl_answers_without_torchvision_and_is_not_run_past_its_context(qwen, write, journal):
    import transformers

    config = transformers.AutoConfig.from_pretrained(qwen)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(qwen)
    flags = {"teacher": "vlm", "model": str(qwen), "max_tokens": 2, "device": "cpu"}
    with pytest.raises(PrefkitError, match="2 of 2 replies cannot be read"):
        annotate(data := write(1), "seen", AnnotateSettings(**flags))
    assert [line["asked"] for line in journal(data)] == ["a first", "b first"]
    with pytest.raises(PrefkitError, match="context holds 500"):
        annotate(write(1, instruction="shine " * 50, name="long"), "seen", AnnotateSettings(**flags))


@pytest.mark.slow
def test_a_processor_that_cannot_be_used_is_named_before_the_weights_are_sought(qwen, data):
    (qwen / "chat_template.json").unlink()
    with pytest.raises(PrefkitError, match="no chat template"):
        annotate(data, "seen", AnnotateSettings(teacher="vlm", model=str(qwen)))
