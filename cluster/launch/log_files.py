"""Measures and removes the files in one job's folder of logs, while tasks may be writing them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from raykorn.cluster.node.runner.logs import BLOCK, RESULT, space_for


class Space(NamedTuple):
    total: int  # bytes, as the writers count them
    output: int  # the part that is standard output and standard error


class _File(NamedTuple):
    modified: float
    path: str
    space: int
    is_result: bool


def measure(folder: str) -> Space:
    total, output, subfolders = BLOCK, 0, set()
    for file in _files(folder):
        total += file.space
        output += 0 if file.is_result else file.space
        subfolders.add(os.path.dirname(file.path))
    return Space(total + BLOCK * len(subfolders - {folder}), output)


def remove(folder: str, *, with_results: bool) -> Iterator[int]:
    """Remove a finished job's files. Yields the space that each step has freed."""
    for file in _files(folder):
        if with_results or not file.is_result:
            yield _remove(file, folder)
    yield _remove_if_empty(folder)


def remove_oldest_output(folder: str, space: int) -> Iterator[int]:
    """Free so much of a job's output, if it has that. Yields the space that each step has freed."""
    for file in sorted(file for file in _files(folder) if not file.is_result):
        if space <= 0:
            return
        space -= file.space
        yield _remove(file, folder)


def _files(folder: str, is_result: bool = False) -> Iterator[_File]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            of_result = is_result or f".{RESULT}" in entry.name
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    yield from _files(entry.path, of_result)
                else:
                    stat = entry.stat(follow_symlinks=False)
                    yield _File(stat.st_mtime, entry.path, space_for(stat.st_size), of_result)


def _remove(file: _File, folder: str) -> int:
    try:
        space = space_for(os.lstat(file.path).st_size)  # it may have grown since it was listed
        os.unlink(file.path)
    except OSError:
        return 0
    parent = os.path.dirname(file.path)
    return space if parent == folder else space + _remove_if_empty(parent)


def _remove_if_empty(folder: str) -> int:
    with suppress(OSError):
        os.rmdir(folder)
        return BLOCK
    return 0
