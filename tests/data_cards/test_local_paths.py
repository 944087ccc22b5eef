"""Nothing that is published names a folder of its maker's machine."""

import pytest

from data_cards.base.text import local_folders, without_paths


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ("sb3:/home/ana/arm/sac.zip", "sb3:sac.zip"),
        ("sb3:logs/ana/sac.zip,/home/ana/stats.pkl", "sb3:sac.zip,stats.pkl"),
        (
            "--policy sb3:/a/b.zip --policy 'sb3:/Users/Ana Díaz/my runs/c.zip' --x",
            "--policy sb3:b.zip --policy 'sb3:c.zip' --x",
        ),
        ('{"xml_file": "/home/ana/ant.xml", "b": "~ana/b.xml"}', '{"xml_file": "ant.xml", "b": "b.xml"}'),
        ("From ~/sheets/a.csv and ../../ana/b.csv.", "From a.csv and b.csv."),
        ("vlm//srv/models/qwen", "vlm/qwen"),
        (r"C:\Users\ana\demo.hdf5", "demo.hdf5"),
        ("cfg:/home/ana/a.xml", "cfg:a.xml"),
        ("C:/Users/ana/a.xml", "C:a.xml"),
        ("file:///home/ana/model", "file://model"),
        *(
            (text, text)
            for text in [
                "https://huggingface.co/a/b",
                "http://host:80/a/b/c",
                "user/name",
                "vlm/Qwen/Qwen3-VL",
                "m/s",
                "a / b / c",
                "ALE/Pong-v5",
                "sb3:sac.zip",
                "(a + b)/2/3",
                "episodes/train-00000.parquet",
            ]
        ),
    ],
)
def test_a_path_is_cut_to_its_last_name(text, published):
    assert without_paths({text: [text, 1, None]}) == {published: [published, 1, None]}
    assert bool(list(local_folders({"key": [text]}))) == (text != published)
