"""The journal: its records, its migrations and its account of usage."""
