"""The steps of a push: run the preflight checks, upload the shards, and commit them or show a preview."""

import json
import sys
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, constants

from hf_coreset.console import logger
from hf_coreset.data.provenance import Provenance
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_command, format_flags, format_list, format_size, quote_arguments
from hf_coreset.hub.errors import run_hub_operation
from hf_coreset.hub.source_detection import detect_hub_sources
from hf_coreset.options import PublishingOptions
from hf_coreset.publishing.cards import parse_card
from hf_coreset.publishing.changes import ChangeBuilder, resolve_content_types
from hf_coreset.publishing.licenses import build_license_metadata, format_license, parse_license_option
from hf_coreset.publishing.manifest import MANIFEST_FILE
from hf_coreset.publishing.repository import Repository, run_preflight_checks
from hf_coreset.publishing.uploads import Change, commit_change, upload_file
from hf_coreset.runs.exports import estimate_export_bytes
from hf_coreset.runs.file_lists import check_file_lists
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore


def check_push_allowed(repo_id: str, source: Provenance, options: PublishingOptions, advice: str = "") -> Repository:
    """Run the preflight checks and return the target repository. A dry run logs a failed check and continues."""
    content_types = resolve_content_types(options)
    parse_license_option(options.license)
    try:
        return run_hub_operation(lambda: run_preflight_checks(repo_id, source, content_types, options), advice)
    except CoresetError as error:
        if not options.dry_run:
            raise
        logger.info(f"A real push would fail: {error}")
        return Repository(repo_id)


def push_run(run: RunState, repo_id: str, options: PublishingOptions) -> str:
    """Publish the coreset or the scores of `run` to `repo_id`, and return the repository's URL."""
    flag_values = options.get_values(PublishingOptions) | {"source": run.dataset.moved_to}
    flags = format_flags({name: value for name, value in flag_values.items() if value})
    advice = f"The run is intact; retry with: {format_command('push', run.directory, repo_id, *flags)}"
    store = RunStore.from_state(run)
    # The lock keeps a concurrent `select` from replacing the export while it is read.
    with store.lock_directory(), store.create_temporary_directory() as temporary_directory:
        run = store.load_state()
        if run.get_coreset_mask(options.name) is None and not options.scores_only:
            select_command = format_command("select", run.directory, "--keep", 0.5)
            raise CoresetError(f"{run.directory} has no coreset yet. Run `{select_command}`.")
        check_file_lists(run, options.name)
        repository = check_push_allowed(repo_id, _update_provenance(run), options, advice)
        builder = ChangeBuilder(run, options, repository)
        if repository.commit is None and not options.dry_run:
            create_repo = partial(HfApi().create_repo, repo_type="dataset", private=not options.public, exist_ok=True)
            run_hub_operation(lambda: create_repo(repository.id), advice)

        def upload_shard(path: Path) -> CommitOperationAdd:
            if options.dry_run:
                return CommitOperationAdd(path.name, path)
            return run_hub_operation(lambda: upload_file(repository.id, path), advice)

        change = builder.build_change(upload_shard, temporary_directory)
    for note in _collect_notes(builder, change):
        logger.info(note)
    url = f"{constants.ENDPOINT}/datasets/{repository.id}"
    if options.dry_run:
        _report_dry_run(change, builder, repository, store)
    else:
        is_private = run_hub_operation(lambda: commit_change(repository.id, change, options.public), advice).is_private
        hint = " It was already private; change that in its settings." if is_private and options.public else ""
        logger.info(f"Pushed to {url} ({'private' if is_private else 'public'}).{hint}")
    if config_names := [name for name, record in change.records.items() if repository.can_lose_rows(name, record)]:
        logger.info(_format_history_notice(repository.id, config_names))
    return url


def _update_provenance(run: RunState) -> Provenance:
    """Return the provenance of `run`, plus any Hub source that its dataset directory shows now but did not then."""
    provenance = run.provenance
    if provenance.kind not in ("folder", "images"):
        return provenance
    sources = detect_hub_sources([str(Path(run.dataset.location).expanduser())])
    derived_from = sorted({*provenance.derived_from, *sources.names})
    has_unknown_source = provenance.has_unknown_hub_source or sources.has_unknown_source
    return provenance.model_copy(update={"derived_from": derived_from, "has_unknown_hub_source": has_unknown_source})


def _collect_notes(builder: ChangeBuilder, change: Change) -> list[str]:
    """Return what the user may not expect of the published split names and license."""
    renamed_splits = {old: new for record in change.records.values() for old, new in record.renamed_splits.items()}
    notes = [f"The split {old!r} is published as {new!r}." for old, new in renamed_splits.items()]
    source_license = builder.run.provenance.license
    source_terms = format_license(source_license)
    if change.license_id and source_terms and build_license_metadata([source_license])["license"] != change.license_id:
        notes.append(f"The source's license is {source_terms}, which --license does not change. The card names both.")
    card_license = parse_card(builder.repository.card).data.get("license")
    if not (change.license_id or source_terms) and card_license in (None, "unknown"):
        notes.append("The card states no license. To add one, push with --license, such as --license cc-by-4.0.")
    return notes


def _report_dry_run(change: Change, builder: ChangeBuilder, repository: Repository, store: RunStore) -> None:
    """Log the files that `change` would add and delete, and write its card and manifest to the run directory."""
    logger.info(f"Would upload to {repository.id} ({'public' if builder.options.public else 'private'}):")
    for name, record in change.records.items():
        rows = builder.image_rows.get(record.content_type)
        if rows and rows.needs_download:
            mask = rows.run.table.usable_mask if rows.train_mask is None else rows.train_mask
            estimated_size = format_size(estimate_export_bytes(rows.run, mask, rows.splits))
            logger.info(f"  {name}/*.parquet  about {estimated_size}, from the source's shards")
        for path, size in record.file_sizes.items():
            logger.info(f"  {path}  {format_size(size)}")
    directory = store.directory / "upload"
    if directory.exists() and not (directory / MANIFEST_FILE).exists():  # The user created it.
        directory = store.directory / "upload-preview"
    for path, content in change.render_metadata_files(repository).items():
        preview_path = store.write_artifact(f"{directory.name}/{path}", content)
        logger.info(f"  {path}  {format_size(len(content))}  see {preview_path}")
    for path in change.list_stale_paths(repository, *change.records):
        logger.info(f"  delete {path}")


def _format_history_notice(repo_id: str, config_names: list[str]) -> str:
    squash_call = f'super_squash_history({json.dumps(repo_id)}, repo_type="dataset")'
    squash_command = quote_arguments(sys.executable, "-c", f"import huggingface_hub; huggingface_hub.{squash_call}")
    return (
        f"Rows that this push removes from the config {format_list(config_names)} stay in the history of "
        f"{repo_id}, where anyone with read access can download them. To squash the history into one commit, "
        f"which cannot be undone, run after the push:\n  {squash_command}"
    )
