"""Helpers for the tests that load datasets from the mock Hub."""

from hf_coreset.data.cache import Cache
from hf_coreset.data.shards import fetch_shards
from hf_coreset.data.source import load_source
from hf_coreset.data.splits import extract_image_bytes
from hf_coreset.option_parsing import parse_options
from hf_coreset.options import ReadingOptions, RunOptions


def open_source(name, **options):
    return load_source(name, parse_options(ReadingOptions, options), Cache.from_options(RunOptions(cache_dir="cache")))


def read_train_images(source):
    batches = (table for shard in fetch_shards(source.train.shards) for _, table in source.train.read_shard(shard))
    return [content for table in batches for content in extract_image_bytes(table[source.image_column])]
