"""Unreadable rows, row order and the cache."""

from pathlib import Path

import numpy as np
import pytest

from hf_coreset import CoresetError, prune, score
from hf_coreset.preprocessing import stages
from tests.support import factories
from tests.support.preprocessing import make_file_dataset, preprocess_dataset, read_pixels


def test_unreadable_rows_are_reported_and_other_rows_keep_their_indices(quick, capsys):
    files = factories.get_image_bytes(factories.make_dataset(35))
    jpeg = factories.encode_image(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8), "JPEG")
    files[3] = jpeg[: len(jpeg) // 2]
    files[20] = b""
    options = quick | {"batch_size": 32}  # 33 usable rows leave a batch of one.
    kept = prune(make_file_dataset(files), keep=1, output_dir="run", **options)
    output = capsys.readouterr().out
    assert "2 unreadable rows" in output
    assert "row 3 3.img" in output and "row 20 empty.png" in output
    assert [row for row, du in enumerate(factories.read_score_table("run")["du"]) if du is None] == [3, 20]
    intact = make_file_dataset(files).select([row for row in range(35) if row not in (3, 20)])
    assert list(kept["grand"]) == list(score(intact, **options)["grand"])


def test_mostly_unreadable_dataset_is_rejected(quick, no_training):
    with pytest.raises(CoresetError, match="only 2 of 6"):
        score(make_file_dataset([factories.make_image_bytes(0, 0)] * 2 + [b"invalid"] * 3 + [None]), **quick)


def test_cache_entry_is_reused_only_if_valid(monkeypatch):
    first = preprocess_dataset(factories.make_dataset(6))
    assert preprocess_dataset(factories.make_dataset(6, seed=1)).paths != first.paths
    assert preprocess_dataset(factories.make_dataset(6), size=8).paths != first.paths
    expected = read_pixels(first)
    first.paths[0].write_bytes(b"truncated")
    assert (read_pixels(preprocess_dataset(factories.make_dataset(6))) == expected).all()
    monkeypatch.setattr(stages, "decode_images", None)
    assert preprocess_dataset(factories.make_dataset(6)).paths == first.paths


def test_cache_evicts_least_recently_used_entries_and_no_user_files():
    factories.write_images("cache", "user.png", f"{'a' * 32}/user.png")
    files = [
        preprocess_dataset(factories.make_dataset(6, seed=seed), max_bytes=12_000).paths[0] for seed in (0, 1, 0, 2)
    ]
    assert [file.exists() for file in files] == [True, False, True, True]
    assert len(list(Path("cache").rglob("user.png"))) == 2


def test_row_order_is_preserved_across_shards_and_threads(monkeypatch):
    monkeypatch.setattr(stages, "BATCH_SIZE", 2)
    monkeypatch.setattr("hf_coreset.data.splits.ROWS_PER_SLICE", 7)
    data = factories.make_dataset(20).shuffle(0)
    assert (read_pixels(preprocess_dataset(data)) == np.stack([np.array(image) for image in data["img"]])).all()


def test_on_demand_decoding_gives_equal_scores(quick, capsys):
    cached = score(factories.make_dataset(), output_dir="cached", **quick)
    assert score(factories.make_dataset(), cache_dir="full", cache_gb=0, **quick).to_dict() == cached.to_dict()
    assert "decoded in every epoch" in capsys.readouterr().out and not list(Path("full").rglob("*.npy"))
