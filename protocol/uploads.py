"""Limits on what users upload: a working directory, a pickled call or an environment."""

MAX_UPLOAD = 256 * 2**20  # bytes, as sent
MAX_UNPACKED = 2**30  # bytes in a working directory, once unzipped
MAX_FILES = 50_000  # files and folders in a working directory
MAX_ENVIRONMENT = 2**20  # bytes in an exported environment
DIGEST = r"^[0-9a-f]{64}$"  # an upload's name is its SHA-256
