"""The state of a dataset repository on the Hub, and the read-only checks that find what would make a push fail."""

import re
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from huggingface_hub import DatasetInfo, HfApi, constants, get_session, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from hf_coreset.data.hub_tree import list_repository_files, read_repository_file
from hf_coreset.data.provenance import Provenance
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.options import PublishingOptions
from hf_coreset.publishing.cards import CARD_FILE, get_card_configs, parse_card, validate_card
from hf_coreset.publishing.licenses import parse_license_option
from hf_coreset.publishing.manifest import MANIFEST_FILE, ConfigRecord, ContentType, parse_manifest

NON_DATA_PATH = re.compile(rf"(readme|licen[cs]e|citation)(\.\w+)?|\.git\w+|{MANIFEST_FILE}", re.IGNORECASE)
# The shards of a large push. `datasets` ignores a directory that begins with two underscores until a card lists it.
STAGED_SHARD_PATH = re.compile(r"[^/]+/__[0-9a-f]{32}/[^/]+-\d{5}-of-\d{5}\.parquet")
MAX_PATHS_PER_REQUEST = 256
TYPICAL_SHARD = "train-00000-of-00001.parquet"
REPUBLISH_ADVICE = (
    "so you may not be allowed to redistribute its images. "
    "Pass --scores-only to publish without them, or --republish if its terms allow it."
)


@dataclass
class Repository:
    id: str  # The canonical ID, to which any previous name redirects.
    commit: str | None = None  # None if the repository does not exist.
    is_private: bool = True
    file_sizes: dict[str, int] = field(default_factory=dict)
    card: str = ""
    records: dict[str, ConfigRecord] = field(default_factory=dict)

    @classmethod
    def from_hub(cls, repo_id: str, revision: str | None = None) -> "Repository":
        try:
            info = HfApi().dataset_info(repo_id, revision=revision)
        except RepositoryNotFoundError:
            return cls(repo_id)
        except HFValidationError:
            raise CoresetError(f"Expected a repository ID such as me/name, found {repo_id!r}.") from None
        file_sizes = list_repository_files(info.id, str(info.sha))
        card = read_repository_file(info.id, CARD_FILE, info.sha) if CARD_FILE in file_sizes else None
        manifest = read_repository_file(info.id, MANIFEST_FILE, info.sha) if MANIFEST_FILE in file_sizes else None
        records = parse_manifest(manifest, info.id) if manifest else {}
        return cls(info.id, info.sha, bool(info.private), file_sizes, card or "", records)

    @property
    def managed_paths(self) -> set[str]:
        """The files that a push wrote and that still have their recorded size, or that an interrupted push staged."""
        paths = set(filter(STAGED_SHARD_PATH.fullmatch, self.file_sizes))
        for record in self.records.values():
            recorded_sizes = record.pending_deletions | record.file_sizes
            paths |= {path for path, size in recorded_sizes.items() if self.file_sizes.get(path) == size}
        return paths

    def list_config_paths(self, *config_names: str) -> list[str]:
        """Return the managed files in the directories of `config_names`."""
        return sorted(path for path in self.managed_paths if path.partition("/")[0] in config_names)

    def can_lose_rows(self, config_name: str, new_record: ConfigRecord) -> bool:
        """Return False only if `new_record` is known to contain every image that `config_name` has published."""
        record = self.records.get(config_name)
        if record is None or record.content_type == "scores":
            return False
        has_interrupted_deletion = any(path in self.file_sizes for path in record.pending_deletions)
        if has_interrupted_deletion or not record.published_rows:
            return True
        new_rows = new_record.published_rows
        return not all(rows.is_subset_of(new_rows.get(split)) for split, rows in record.published_rows.items())

    def check_target(self, content_types: dict[str, ContentType], public: bool) -> None:
        """Reject a push of the configs in `content_types` that would expose data or overwrite unmanaged data."""
        if not self.is_private and not public:
            raise CoresetError(f"{self.id} is public. Pass --public to push into it, or choose a new repository.")
        managed_paths = self.managed_paths
        data_paths = [path for path in self.file_sizes if not (path in managed_paths or NON_DATA_PATH.fullmatch(path))]
        configs = get_card_configs(parse_card(self.card))
        for name, content_type in content_types.items():
            record = self.records.get(name)
            # If the card lists no configs, the Hub detects data files itself, and listing a config would hide them.
            conflicts = [path for path in data_paths if path.startswith(f"{name}/") or not self.records]
            if name in configs and not (record and configs[name].get("data_files") == record.list_data_files(name)):
                conflicts.append(f"the config {name}")
            if conflicts:
                raise CoresetError(
                    f"{self.id} contains data that hf_coreset did not write ({format_list(conflicts, 3)}). "
                    "Choose a new repository."
                )
            if record and record.content_type != content_type:
                raise CoresetError(f"The config {name} of {self.id} has another type of content. Pass another --name.")

    def check_gitignore(self, paths: list[str]) -> None:
        """Reject a push if `.gitignore` matches any of `paths`, which the client would skip without an error."""
        ignored_paths = []
        for batch in batched(paths, MAX_PATHS_PER_REQUEST):  # noqa: B911, RUF100 (Python 3.12 lacks `strict`)
            response = get_session().post(  # The preupload endpoint is read-only.
                f"{constants.ENDPOINT}/api/datasets/{self.id}/preupload/main",
                json={"files": [{"path": path, "sample": "", "size": 0} for path in batch]},
                headers=build_hf_headers(),
            )
            hf_raise_for_status(response)
            ignored_paths += [file["path"] for file in response.json()["files"] if file["shouldIgnore"]]
        if ignored_paths:
            raise CoresetError(
                f"The .gitignore of {self.id} matches {format_list(ignored_paths, 3)}, which the Hub would omit from "
                "the commit. Remove that pattern, or choose a new repository."
            )


def run_preflight_checks(
    repo_id: str, provenance: Provenance, content_types: dict[str, ContentType], options: PublishingOptions
) -> Repository:
    """Check the login, the target repository, the source's restrictions and the card, and return the target."""
    if not get_token():
        raise CoresetError("Pushing requires a Hugging Face token, and none is set. Run `hf auth login`.")
    user = HfApi().whoami()
    repository = Repository.from_hub(repo_id if "/" in repo_id else f"{user['name']}/{repo_id}")
    # By current name, because a source may have been renamed or transferred since it was scored.
    sources = dict(map(_fetch_source, provenance.hub_sources))
    if repository.id.lower() in map(str.lower, sources):
        raise CoresetError(f"{repository.id} is the source, which is never overwritten. Choose a new repository.")
    if repository.commit is not None:
        HfApi().auth_check(repository.id, repo_type="dataset", write=True)
    elif not _can_create_repository(user, _get_namespace(repository.id)):
        raise CoresetError(
            f"The token of {user['name']} may not create {repository.id}. "
            "Push to your user or organization namespace, after `hf auth login` with a write token."
        )
    repository.check_target(content_types, options.public)
    if ".gitignore" in repository.file_sizes:
        repository.check_gitignore([*(f"{name}/{TYPICAL_SHARD}" for name in content_types), CARD_FILE, MANIFEST_FILE])
    if not (options.scores_only or options.republish):
        if provenance.has_unknown_hub_source:
            raise CoresetError(f"The dataset comes from a Hub repository that cannot be checked, {REPUBLISH_ADVICE}")
        for name, source in sources.items():
            if restriction := _find_restriction(source, repository.id, options.public):
                raise CoresetError(f"The source {name} is {restriction}, {REPUBLISH_ADVICE}")
    validate_card(repository.card, provenance, parse_license_option(options.license))
    return repository


def _fetch_source(name: str) -> tuple[str, DatasetInfo | None]:
    """Return the current name and the info of the dataset `name`. The info is None if the token cannot see it."""
    try:
        source = HfApi().dataset_info(name)
    except RepositoryNotFoundError:
        return name, None
    return source.id, source


def _find_restriction(source: DatasetInfo | None, repo_id: str, public: bool) -> str | None:
    """Return why copying images from `source` to `repo_id` needs the user's consent, or None if it does not."""
    if source is None:
        return "private or deleted"
    if source.gated:
        return "gated"
    has_same_audience = not public and _get_namespace(source.id) == _get_namespace(repo_id)
    return "private" if source.private and not has_same_audience else None


def _can_create_repository(user: dict[str, Any], namespace: str) -> bool:
    """Return whether `user`, a response of `whoami`, has a token that can write to `namespace`."""
    token = user.get("auth", {}).get("accessToken", {})
    if fine_grained := token.get("fineGrained"):
        writable = [scope["entity"] for scope in fine_grained["scoped"] if "repo.write" in scope["permissions"]]
    else:
        writable = [user, *(org for org in user.get("orgs", []) if org.get("roleInOrg") not in ("read", "no_access"))]
    return token.get("role") != "read" and any(entity.get("name", "").lower() == namespace for entity in writable)


def _get_namespace(repo_id: str) -> str:
    return repo_id.partition("/")[0].lower()
