"""Names what a job runs, so that its run time can be predicted from jobs that ran the same."""

import re
from collections.abc import Sequence
from hashlib import blake2b

PROGRAM_WORDS = 3  # as in `python -m train`


def program_digests(name: str, command: Sequence[str], together: int) -> list[str]:
    """One digest of exactly what runs, and one that leaves out numbers and most arguments.

    `together` is how many tasks or bundles start as one. A digest is short, and keeps a command's
    secrets out of an exported history.
    """
    program = re.sub("[0-9]+", "", name or " ".join(command[:PROGRAM_WORDS]))
    return [_digest(name, str(together), *command), _digest(program)]


def _digest(*words: str) -> str:
    return blake2b("\0".join(words).encode(errors="replace"), digest_size=4).hexdigest()
