"""Stores: the format on disk, and the views that select, extend and join them."""

from dali_pipes.store.source import DataSource, Mixture, kind_in
from dali_pipes.store.store import CHANNELS, Store, as_store, row_in
