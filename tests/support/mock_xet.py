"""The mock Hub's Xet storage: the real client writes to a `local://` directory, and the server reads files back."""

import shutil
import struct
import tempfile
from pathlib import Path

RECORD_BYTES = 48
END_OF_FILE_SECTION = b"\xff" * 32
HAS_VERIFICATION_RECORDS = 1 << 31
HAS_SHA256_RECORD = 1 << 30


def read_uploaded_files(cas_directory):
    """Return the content of each file in `cas_directory`, by its SHA-256 hex digest."""
    import hf_xet  # Imported late because it reads environment variables that the caller sets first.

    with tempfile.TemporaryDirectory() as temporary_directory:
        # The uploading process may still hold the lock on the index database, so read from a snapshot.
        snapshot = Path(temporary_directory, "cas")
        shutil.copytree(cas_directory, snapshot)
        group = hf_xet.XetSession().new_download_stream_group(endpoint=f"local://{snapshot}")
        return {
            sha256: b"".join(group.download_stream(hf_xet.XetFileInfo(xet_hash)))
            for shard_path in snapshot.glob("xet/xorbs/shards/*.mdb")
            for xet_hash, sha256 in parse_file_hashes(shard_path.read_bytes())
        }


def parse_file_hashes(shard):
    """Yield the Xet hash and the SHA-256 of each file in a Xet metadata shard."""
    offset = RECORD_BYTES
    while not shard.startswith(END_OF_FILE_SECTION, offset):
        xet_hash = format_hash(shard, offset)
        flags, segment_count = struct.unpack_from("<II", shard, offset + 32)
        records_per_segment = 2 if flags & HAS_VERIFICATION_RECORDS else 1
        offset += RECORD_BYTES * (1 + records_per_segment * segment_count)
        if flags & HAS_SHA256_RECORD:
            yield xet_hash, format_hash(shard, offset)
            offset += RECORD_BYTES


def format_hash(shard, offset):
    """Xet stores a hash as four little-endian 64-bit integers."""
    return "".join(f"{word:016x}" for word in struct.unpack_from("<4Q", shard, offset))
