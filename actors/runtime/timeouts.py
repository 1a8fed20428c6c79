"""`asyncio.timeout`, which Python 3.10 lacks. It raises `asyncio.TimeoutError`."""

import sys

__all__ = ["async_timeout"]

if sys.version_info >= (3, 11):
    from asyncio import timeout as async_timeout
else:
    from async_timeout import timeout as async_timeout
