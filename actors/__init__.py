"""The four actors. Each is a thin `actor` shell around a plain `machine`."""
