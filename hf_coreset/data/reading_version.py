"""Versions of the rules that turn files into rows and labels.

A run stores the version that it was scored under and reopens its source under the same one, so that a correction to
the rules does not change the rows that its scores belong to. New runs use `READING_VERSION`.

Version 2 corrects these readings of version 1:

- Zip member names in UTF-8 without the UTF-8 flag were decoded as CP437.
- Directories such as `.22 cal` were treated as hidden.
- A tar file was read up to its first end-of-archive marker or invalid header.
- The class names in a JSON label file were not applied to its class ids.
- Labels that differ only in whitespace or Unicode normalization were distinct classes.
- A column of class names was the label even if two class ids share a name.
"""

from hf_coreset.options import ReadingOptions

INITIAL_READING_VERSION = 1
READING_VERSION = 2


class StoredReadingOptions(ReadingOptions):
    """The options that reopen the source of an existing run."""

    reading_version: int


def get_reading_version(options: ReadingOptions) -> int:
    return options.reading_version if isinstance(options, StoredReadingOptions) else READING_VERSION
