"""The HTTP API: `guard` comes first, `routes` are thin, and `jobs` and `service` do the work."""
