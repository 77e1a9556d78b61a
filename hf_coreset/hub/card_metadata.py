"""Parse a dataset card: its license and citation, and each config's data files, features and split sizes."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import yaml
from datasets import DatasetInfo
from datasets.info import DatasetInfosDict
from fsspec.utils import glob_translate
from huggingface_hub import DatasetCard, DatasetCardData

from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list


@dataclass
class DatasetConfig:
    name: str | None = None
    # Regular expressions for the data files, by split. The key None means that the file names determine the split.
    split_patterns: dict[str | None, list[str]] = field(default_factory=dict)
    info: DatasetInfo = field(default_factory=DatasetInfo)

    def match_splits(self, path: str) -> list[str | None]:
        """Return the splits whose patterns match `path`, or an empty list if it is not part of this config."""
        patterns_by_split = self.split_patterns or {None: [".*"]}
        return [split for split, patterns in patterns_by_split.items() if re.match("|".join(patterns), path)]


def parse_license_and_citation(card: str) -> dict[str, Any]:
    """Return the license keys in the metadata of `card`, and the BibTeX blocks in its text."""
    metadata = _parse_metadata(card).to_dict()
    return {
        "license": {key: metadata[key] for key in ("license", "license_name", "license_link") if metadata.get(key)},
        "citation": "\n\n".join(re.findall(r"```\w*\s*(@\w+\s*\{.*?)\s*```", card, re.DOTALL)) or None,
    }


def strip_configs(card: str) -> str:
    """Reduce `card` to its license and citation, for a revision whose files it does not describe."""
    attribution = parse_license_and_citation(card)
    return f"---\n{yaml.safe_dump(attribution['license'])}---\n```\n{attribution['citation'] or ''}\n```\n"


def find_config(dataset_name: str, card: str, requested_name: str | None) -> DatasetConfig | None:
    """Return the config `requested_name` of `card`, or else its default config. Return None if it lists no configs."""
    metadata = _parse_metadata(card)
    entries = [entry for entry in metadata.get("configs") or [] if isinstance(entry, dict)]
    configs = {str(entry.get("config_name", "default")): entry for entry in entries}
    if not configs:
        return None
    default_name = next((name for name, entry in configs.items() if entry.get("default") or name == "default"), None)
    name = resolve_config_name(dataset_name, list(configs), requested_name or default_name)
    data_directory = (configs[name].get("data_dir") or "").strip("/")
    config = DatasetConfig(name)
    for entry in to_list(configs[name].get("data_files") or "**"):
        split, globs = (entry["split"], entry["path"]) if isinstance(entry, dict) else (None, entry)
        for glob in to_list(globs):
            full_glob = f"{data_directory}/{glob.removeprefix('./')}".removeprefix("./").lstrip("/")
            config.split_patterns.setdefault(split and str(split), []).append(glob_translate(full_glob))
    with suppress(Exception):  # The metadata can be malformed in any way. The data files provide the same information.
        config.info = DatasetInfosDict.from_dataset_card_data(metadata)[name]
    return config


def resolve_config_name(dataset_name: str, config_names: list[str], requested_name: str | None) -> str:
    """Return `requested_name` if it exists, or the only one of `config_names` if none is requested."""
    if requested_name in config_names or (requested_name is None and len(config_names) == 1):
        return requested_name or config_names[0]
    problem = f"has no config {requested_name!r}" if requested_name else "has several configs"
    raise CoresetError(f"{dataset_name} {problem}. Pass --dataset-config with one of: {format_list(config_names, 20)}.")


def to_list(value: Any) -> list[Any]:
    """Normalize a metadata `value`, which may be a list, a single item or missing."""
    return value if isinstance(value, list) else [value] if value else []


def _parse_metadata(card: str) -> Any:
    """Return the YAML front matter of `card` as a `DatasetCardData`, which is empty if that is missing or invalid."""
    if card.lstrip().startswith("---"):
        with suppress(ValueError, yaml.YAMLError):
            return DatasetCard(card, ignore_metadata_errors=True).data
    return DatasetCardData()
