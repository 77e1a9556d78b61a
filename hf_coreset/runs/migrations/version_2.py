"""Open runs of format version 2.

Version 3 only adds keys, so a version 2 manifest is valid with the defaults of `Manifest`, and the first write raises
its `format_version`. This module has the values that version 2 did not record.
"""

from hf_coreset.data.loading import LoadedSplits
from hf_coreset.runs.manifest import SourceMetadata

UNRECORDED_DECODER_VERSION = 2


def has_unrecorded_partition(metadata: SourceMetadata, loaded: LoadedSplits) -> bool:
    """Return whether a run without `origin.split_column` was scored on splits that came from a `split` column.

    Version 2 used that column only in local files, and version 1 never did.
    """
    if metadata.split not in loaded.splits:
        return True
    return loaded.provenance.kind != "hub" and loaded.splits[metadata.split].row_count != metadata.rows
