"""The steps that `partition.py` is made of: admission, application states, and granting."""
