"""Upload files one at a time, and commit them so that readers see a change atomically."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.publishing.cards import CARD_FILE, render_card
from hf_coreset.publishing.manifest import MANIFEST_FILE, ConfigRecord, encode_manifest
from hf_coreset.publishing.repository import STAGED_SHARD_PATH, Repository

MAX_FILES_PER_COMMIT = 50  # The Hub recommends at most 50 to 100.
type Operation = CommitOperationAdd | CommitOperationDelete


@dataclass
class Change:
    """The records of one push by config name, and its data files by path in the repository."""

    records: dict[str, ConfigRecord] = field(default_factory=dict)
    files: dict[str, CommitOperationAdd] = field(default_factory=dict)
    license_id: str | None = None  # From `--license`.

    def render_metadata_files(self, repository: Repository) -> dict[str, bytes]:
        """Return the card and the manifest that `repository` has after this change, by path."""
        records = dict(repository.records)
        has_chosen_license = bool(self.license_id) or any(record.has_chosen_license for record in records.values())
        for name, record in self.records.items():
            # Recorded so that they still count as managed files if the push is interrupted before it deletes them.
            stale_paths = self.list_stale_paths(repository, name) if record.shard_directory else []
            pending_deletions = {path: repository.file_sizes[path] for path in stale_paths}
            values = {"pending_deletions": pending_deletions, "has_chosen_license": has_chosen_license}
            records[name] = record.model_copy(update=values)
        card = render_card(repository.card, repository.id, records, self.license_id)
        return {CARD_FILE: card.encode(), MANIFEST_FILE: encode_manifest(records)}

    def list_stale_paths(self, repository: Repository, *config_names: str) -> list[str]:
        """Return the files of `config_names` in `repository` that this change does not overwrite, and so deletes."""
        return [path for path in repository.list_config_paths(*config_names) if path not in self.files]


def upload_file(repo_id: str, path: Path) -> CommitOperationAdd:
    """Upload `path`, which can then be deleted. The returned operation adds its content to a commit, under any name."""
    operation = CommitOperationAdd(f"uploading/{path.name}", path)
    if not constants.HF_HUB_DISABLE_XET:
        # Request the write token once here: Xet discards the Hub's error message, and retries a rate limit silently.
        token_url = f"{constants.ENDPOINT}/api/datasets/{repo_id}/xet-write-token/main"
        hf_raise_for_status(get_session().get(token_url, headers=build_hf_headers()))
    # The repository's .gitignore must not match this temporary path; `commit_change` checks the final one.
    HfApi().preupload_lfs_files(repo_id, [operation], repo_type="dataset", gitignore_content="#")
    if operation.path_or_fileobj:  # The Hub requires some small files to be sent inline with the commit.
        operation.path_or_fileobj = path.read_bytes()
    return operation


def commit_change(repo_id: str, change: Change, public: bool) -> Repository:
    """Fetch the repository's current state, commit `change` on top of it, and return that state. Safe to retry.

    A small change is one commit. A staged one first commits its shards to a hidden directory, then points the card at
    that directory in one commit, and finally deletes the previous shards.
    """
    repository = Repository.from_hub(repo_id)
    repository.check_target({name: record.content_type for name, record in change.records.items()}, public)
    repository.check_gitignore([*change.files, CARD_FILE, MANIFEST_FILE])
    title = " and ".join(change.records)
    # The client commits each operation object only once, so a retry needs new ones.
    additions = {path: copy.copy(operation) for path, operation in change.files.items()}
    for path, operation in additions.items():
        operation.path_in_repo = path
    staged_shards = [additions.pop(path) for path in change.files if STAGED_SHARD_PATH.fullmatch(path)]
    missing_shards = [shard for shard in staged_shards if shard.path_in_repo not in repository.file_sizes]
    _commit_in_batches(repository, missing_shards, f"Upload shards for {title}")

    for path, content in change.render_metadata_files(repository).items():
        additions[path] = CommitOperationAdd(path, content)
    deletions = [CommitOperationDelete(path) for path in change.list_stale_paths(repository, *change.records)]
    is_staged = any(record.shard_directory for record in change.records.values())
    operations: list[Any] = [*additions.values(), *([] if is_staged else deletions)]
    _create_commit(repository, operations, f"Publish {title} with hf_coreset")
    if is_staged:
        _commit_in_batches(repository, deletions, f"Delete the previous shards of {title}")
    return repository


def _commit_in_batches(repository: Repository, operations: Sequence[Operation], message: str) -> None:
    for start in range(0, len(operations), MAX_FILES_PER_COMMIT):
        _create_commit(repository, operations[start : start + MAX_FILES_PER_COMMIT], message)


def _create_commit(repository: Repository, operations: Sequence[Operation], message: str) -> None:
    """Commit `operations`, advance `repository.commit`, and verify that the Hub applied all of them.

    A concurrent commit makes this fail with HTTP 412, and the retry then starts from that commit.
    """
    commit_info = HfApi().create_commit(
        repository.id, operations, commit_message=message, repo_type="dataset", parent_commit=repository.commit
    )
    repository.commit = commit_info.oid
    expected_sizes = {
        operation.path_in_repo: operation.upload_info.size if isinstance(operation, CommitOperationAdd) else None
        for operation in operations
    }
    entries = HfApi().get_paths_info(repository.id, [*expected_sizes], repo_type="dataset", revision=repository.commit)
    actual_sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    if mismatches := [path for path, size in expected_sizes.items() if actual_sizes.get(path) != size]:
        raise CoresetError(
            f"The Hub accepted the commit to {repository.id} but did not apply it to {format_list(mismatches, 3)}, "
            "so the dataset is incomplete. Check the repository's .gitignore, and push again."
        )
