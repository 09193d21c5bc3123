"""The on-disk format: a manifest, memory-mapped columns and WebDataset shards."""

from dali_pipes.store.reader import CHANNELS, Store, as_store, row_in
from dali_pipes.store.source import DataSource
