"""`api` speaks HTTP for both the commands and `client`, which is what Python programs use."""
