"""The on-disk format: a manifest, memory-mapped columns and WebDataset shards."""
