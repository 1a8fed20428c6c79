"""The dispatcher carries batches between the other three."""
