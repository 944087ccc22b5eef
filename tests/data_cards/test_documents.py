"""JSON that is too deep or too large is refused by the name of its limit."""

import json

import pytest

from data_cards import PrefkitError, open_dataset
from data_cards.base import limits

pytestmark = pytest.mark.usefixtures("no_plots")


def nested(levels):
    value = 1
    for _ in range(levels):
        value = {"k": value}
    return value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "limit"),
    [("[" * 100_000, "100 levels"), ("[" + "[]," * 15_000_000 + "0]", "4,000,000 values"), (None, "64 MB")],
    ids=["deep", "wide", "large"],
)
def test_an_oversized_manifest_is_refused_cheaply(capped, tmp_path, content, limit):
    with (tmp_path / "manifest.json").open("w") as file:
        file.write(content) if content else file.truncate(3 * 10**9)
    assert f"limit of {limit}" in capped("pref-gen", "inspect", ".")


def test_a_manifest_may_be_nested_up_to_the_limit(toy):
    path = toy.write().root / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"mine": nested(limits.NESTING - 1)}))
    assert open_dataset(path.parent).manifest.mine == nested(limits.NESTING - 1)
    path.write_text(json.dumps(manifest | {"mine": nested(limits.NESTING)}))
    with pytest.raises(PrefkitError, match="limit of 100 levels"):
        open_dataset(path.parent)


@pytest.mark.parametrize("levels", [101, 5000])
def test_deep_attributes_are_refused(toy, levels):
    with pytest.raises(PrefkitError, match=r"attributes: .*limit of 100 levels"):
        toy.change(toy.episodes(1)[0], attributes=nested(levels))
