"""Render the dataset card. A push rewrites some metadata keys and the text between two markers, and keeps the rest."""

from typing import Any

import yaml
from huggingface_hub import DatasetCard

from hf_coreset.data.provenance import Provenance
from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.hub.card_metadata import to_list
from hf_coreset.publishing.card_columns import describe_columns, find_soft_label_column
from hf_coreset.publishing.licenses import build_license_metadata, format_license
from hf_coreset.publishing.manifest import ConfigRecord
from hf_coreset.reporting.summaries import render_template

CARD_FILE = "README.md"
# Published cards contain these markers verbatim, so they must not be reworded.
START_MARKER = "<!-- hf-coreset: each push rewrites the text from here to the closing mark. Write above or below. -->"
END_MARKER = "<!-- hf-coreset: end -->"


def parse_card(text: str) -> DatasetCard:
    """Parse `text`, which may be empty or lack a metadata block."""
    try:
        return DatasetCard(text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}")
    except (ValueError, yaml.YAMLError) as error:
        raise CoresetError(f"The repository's {CARD_FILE} has invalid metadata: {summarize_error(error)}.") from None


def get_card_configs(card: DatasetCard) -> dict[str, dict[str, Any]]:
    return {entry.get("config_name", "default"): entry for entry in card.data.get("configs") or []}


def validate_card(current_text: str, provenance: Provenance, license_id: str | None) -> None:
    """Ask the Hub whether it accepts the metadata of `current_text` combined with the source's and `license_id`."""
    card = parse_card(current_text)
    _set_license(card, [provenance], license_id)
    _add_source_metadata(card, [provenance])
    try:
        card.validate()
    except ValueError as error:
        raise CoresetError(
            f"The Hub would reject the card: {summarize_error(error).removeprefix('- Error: ')[:200]}. "
            f"Fix the metadata in the {CARD_FILE} of the target repository or of the source dataset."
        ) from None


def render_card(current_text: str, repo_id: str, records: dict[str, ConfigRecord], license_id: str | None) -> str:
    """Return the card `current_text`, updated to describe the configs in `records`. `license_id` is `--license`."""
    card = parse_card(current_text)
    default_name = _update_configs(card, records)
    provenances = [record.provenance for record in records.values()]
    has_chosen_license = card.data.get("license") and any(record.has_chosen_license for record in records.values())
    if license_id or not has_chosen_license:
        _set_license(card, provenances, license_id)
    _add_source_metadata(card, provenances)
    _add_task_metadata(card, [record.source for record in records.values()])
    generated_text = render_template(
        "card.md",
        repo_id=repo_id,
        records=records,
        default_name=default_name,
        card_license=format_license({"license": card.data.get("license")}),
        format_license=format_license,
        find_soft_label_column=find_soft_label_column,
        column_descriptions=describe_columns(records.values()),
    )
    text_above, _, remainder = card.text.partition(START_MARKER)
    parts = (text_above, START_MARKER, generated_text, END_MARKER, remainder.rpartition(END_MARKER)[2])
    card.text = "\n\n".join(part.strip("\n") for part in parts if part.strip()) + "\n"
    return card.content


def _update_configs(card: DatasetCard, records: dict[str, ConfigRecord]) -> str:
    """List the configs of `records` in the metadata of `card`, and return the name of the default config."""
    configs = get_card_configs(card)
    for name, record in records.items():
        configs[name] = configs.get(name, {}) | {"config_name": name, "data_files": record.list_data_files(name)}
    default_name = min(configs, key=lambda name: (name != "default", not configs[name].get("default")))
    for config in configs.values():  # `load_dataset` fails if two configs are the default.
        config.pop("default", None)
    if default_name != "default":
        configs[default_name]["default"] = True
    card.data["configs"] = list(configs.values())
    return default_name


def _set_license(card: DatasetCard, provenances: list[Provenance], license_id: str | None) -> None:
    license_metadata = build_license_metadata([provenance.license for provenance in provenances])
    # A license that the owner has set takes precedence over an unknown one.
    if license_metadata["license"] != "unknown" or not card.data.get("license"):
        for key, value in license_metadata.items():
            card.data[key] = value or card.data.get(key)
    if license_id:
        card.data["license"] = license_id
    if license_id not in (None, "other"):  # These two keys describe an unlisted license.
        card.data["license_name"] = None
        card.data["license_link"] = None


def _add_source_metadata(card: DatasetCard, provenances: list[Provenance]) -> None:
    _extend_list(card, "tags", ["coreset", "hf-coreset"])
    _extend_list(card, "source_datasets", [name for provenance in provenances for name in provenance.hub_sources])


def _add_task_metadata(card: DatasetCard, sources: list[dict[str, Any]]) -> None:
    """Tag only labelled images. A callback's run may contain text, audio or tensors, and an audit needs no labels."""
    image_sources = [source for source in sources if source["image_column"] and source["label_column"]]
    if image_sources:
        _extend_list(card, "task_categories", ["image-classification"])
    if any(source["classes"].get("several") for source in image_sources):
        _extend_list(card, "task_ids", ["multi-label-image-classification"])


def _extend_list(card: DatasetCard, key: str, values: list[str]) -> None:
    """Add `values` to the metadata list `key`, without duplicates. An empty list is omitted."""
    card.data[key] = list(dict.fromkeys([*to_list(card.data.get(key)), *values])) or None
