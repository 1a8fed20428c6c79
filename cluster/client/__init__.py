"""`client.py` is what Python programs use. `api.py` makes its HTTP requests, and the CLI's."""
