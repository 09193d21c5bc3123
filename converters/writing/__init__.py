"""Writing a store: the workers that decode, the shards and columns, and staging."""
