"""Drawing a batch with its targets."""
