"""Factories for small repositories on the mock Hub."""

import io
import tarfile
import time
import uuid

from tests.support import factories

CARD = b"---\nlicense: cc-by-sa-4.0\n---\n```bibtex\n@misc{toys, title={Toys}}\n```\n"


def mock_sleep(monkeypatch):
    """Make `time.sleep` skip durations of a second or more, and return the list that records them."""
    durations = []
    real_sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (durations.append if seconds >= 1 else real_sleep)(seconds))
    return durations


def make_repo_id(owner="others"):
    return f"{owner}/set{uuid.uuid4().hex[:8]}"


def encode_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_parquet_shards(dataset, split, shard_count):
    shards = {}
    for index in range(shard_count):
        path = f"data/{split}-{index:05d}-of-{shard_count:05d}.parquet"
        shards[path] = factories.encode_parquet(dataset.shard(shard_count, index))
    return shards


def make_tar_shards(dataset, split, shard_count):
    shards = {}
    for index in range(shard_count):
        shard = dataset.shard(shard_count, index)
        files = {}
        for row, (image, label) in enumerate(zip(factories.get_image_bytes(shard), shard["label"], strict=True)):
            files |= {f"{split}{index}_{row}.png": image, f"{split}{index}_{row}.cls": str(label).encode()}
        shards[f"{split}-{index:04d}.tar"] = encode_tar(files)
    return shards


def add_source_repo(hub, make_shards=make_parquet_shards, shard_count=1, owner="others", card=CARD, **settings):
    """Add a repository with `factories.make_splits()` in `shard_count` training shards, and return its ID."""
    splits = factories.make_splits()
    files = make_shards(splits["train"], "train", shard_count) | make_shards(splits["test"], "test", 1)
    repo_id = make_repo_id(owner)
    hub.add_repo(repo_id, files | {"README.md": card}, **settings)
    return repo_id


def get_complete_downloads(hub):
    """Return the path of each complete download of a data file, including repeats."""
    suffixes = (".parquet", ".tar", ".png")
    return [path for _, path, _, is_complete in hub.downloads if is_complete and path.endswith(suffixes)]
