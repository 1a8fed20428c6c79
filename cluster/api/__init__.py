"""The HTTP API: `routes` are thin, `service` does the work, and `guard` stands before both."""
