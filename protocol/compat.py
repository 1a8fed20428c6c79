"""What Python 3.11 added and 3.10 lacks. Newer names of `typing` come from `typing_extensions`.

On 3.10, `asyncio.TimeoutError` is not the built-in `TimeoutError`, so catch it by its full name.
"""

import sys

__all__ = ["StrEnum", "python_module"]

if sys.version_info >= (3, 11):
    from enum import StrEnum

    _RUN_MODULE = ("-P", "-m")
else:
    from enum import Enum

    class StrEnum(str, Enum):
        def __str__(self) -> str:
            return str(self.value)

    _RUN_MODULE = (
        "-c",
        "import sys; sys.path[:] = filter(None, sys.path); import runpy;"
        " runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)",
    )


def python_module(name: str) -> list[str]:
    """The command that runs a module, without importing anything from the current folder."""
    return [sys.executable, *_RUN_MODULE, name]
