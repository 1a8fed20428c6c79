"""Limits on what users upload: a working directory as a zip file, or a pickled call."""

MAX_UPLOAD = 256 * 2**20
MAX_UNPACKED = 2**30
MAX_FILES = 50_000
DIGEST = r"^[0-9a-f]{64}$"  # an upload's name is its SHA-256
