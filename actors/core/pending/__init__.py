"""The index of waiting asks."""
