"""The four actors. Each is a thin Ray `actor` around a plain state `machine`."""
