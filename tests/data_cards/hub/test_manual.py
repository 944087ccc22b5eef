import pytest

from data_cards import open_dataset
from trainer.core.pretrained import embed_sentences


@pytest.fixture
def language_model():
    """In memory before the stand-in Hub, which has none, takes the real one's place."""
    embed_sentences(["loaded"], "google-t5/t5-small")


@pytest.mark.slow
def test_the_manuals_commands_run(language_model, metaworld_copy, hub, manual_commands, command, tmp_path):
    for words in manual_commands(" user/"):
        small = ["--steps", 2] if words[1] == "recouple" else []
        printed = command(*(word.replace("user/", "alice/") for word in words), *small)
    assert open_dataset("alice/name").pairs() == open_dataset(metaworld_copy).pairs()
    assert "alice/reward-model (private)" in printed
