"""The advice for a damaged file mends it, run as printed."""

import os
import shutil
import subprocess

import pytest

from data_cards import PrefkitError, export_pairs, open_dataset, validate
from data_cards.base.files import refuse_lfs_pointer

SHARD = "episodes/train-00000.parquet"


def test_imported_data_is_imported_again_whole(toy, no_plots, command, paste, tmp_path):
    for split in ("train", "validation"):
        export_pairs(toy.write(), tmp_path / f"my {split}.npz", split=split)
        command("pref-gen", "import", f"my {split}.npz", "--task", "walk", "--split", split, "--out", "my set")
    before = open_dataset(root := tmp_path / "my set").manifest.files
    (root / SHARD).unlink()
    paste(validate(root)[0])
    assert validate(root) == [] and open_dataset(root).manifest.files == before


@pytest.mark.slow
def test_generated_data_is_generated_again(no_plots, command, follow, tmp_path):
    sizes = "--tasks reach --episodes 2 --eval-episodes 2 --pairs 2 --eval-pairs 2 --episode-length 16"
    command("pref-gen", "metaworld", *sizes.split(), "--segment-length", 8, "--workers", 1, "--out", "my set")
    before = (shard := tmp_path / "my set" / SHARD).read_bytes()
    shard.write_bytes(before[:-1])
    follow(validate(tmp_path / "my set")[0], more="--workers 1")
    assert shard.read_bytes() == before


def test_a_picture_is_drawn_again_and_custom_data_is_given_no_flag(toy, follow):
    root = toy.write().root
    next(root.glob("assets/*")).unlink()
    follow(validate(root)[0])
    assert validate(root) == []
    (root / SHARD).unlink()
    assert "overwrite=True" in validate(root)[0]


def test_a_git_lfs_pointer_is_not_called_truncated(toy, no_plots):
    dataset = toy.write()
    refuse_lfs_pointer(dataset.root / SHARD)
    info = dataset.manifest.files[SHARD]
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{info.sha256}\nsize {info.size}\n"
    (dataset.root / SHARD).write_text(pointer)
    with pytest.raises(PrefkitError, match=r"LFS.* lfs pull$"):
        dataset.episodes()


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs Git LFS")
def test_a_clone_without_lfs_is_mended(toy, no_plots, tmp_path):
    def shell(line, folder):
        alone = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        subprocess.run(line, shell=True, cwd=folder, env=os.environ | alone, check=True, capture_output=True)

    commit = "git add . && git -c user.name=a -c user.email=a@example.org commit -m data"
    shell(f"git init && git lfs install --local && git lfs track '*.parquet' && {commit}", toy.write().root)
    shell("git clone toy 'my clone'", tmp_path)
    shell(validate(tmp_path / "my clone")[0].partition("run: ")[2], tmp_path)
    assert validate(tmp_path / "my clone") == []
