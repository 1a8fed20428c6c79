"""Zips a working directory. Unchanged files give the same bytes, so they are uploaded once."""

import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from raykorn.cluster.node import archives
from raykorn.protocol.errors import BadInput
from raykorn.protocol.resources import MEMORY, show_amount
from raykorn.protocol.uploads import MAX_FILES, MAX_UNPACKED, MAX_UPLOAD

IGNORE_FILES = (".gitignore", ".raykornignore")  # the second overrides the first
ALWAYS_IGNORED = (".git", "__pycache__")

# Each ignore file's folder and patterns, from the outermost folder to the innermost.
Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: Path) -> bytes:
    sizes: dict[Path, int] = {}
    archive = io.BytesIO()
    try:
        for path in _walk(folder, [], set()):
            sizes[path] = path.stat().st_size
            if len(sizes) > MAX_FILES:
                raise _too_large(folder, sizes, f"{MAX_FILES:,} files")
        if sum(sizes.values()) > MAX_UNPACKED:
            raise _too_large(folder, sizes, show_amount(MEMORY, MAX_UNPACKED))
        with zipfile.ZipFile(archive, "w") as files:
            for path in sizes:
                archives.add(files, path, _name_of(path, folder))
                if archive.tell() > MAX_UPLOAD:
                    raise _too_large(
                        folder, sizes, f"{show_amount(MEMORY, MAX_UPLOAD)} when packed"
                    )
    except OSError as error:
        raise BadInput(f"working directory: {error.filename}: {error.strerror}") from None
    return archive.getvalue()


def _walk(folder: Path, rules: Rules, ancestors: set[Path]) -> Iterator[Path]:
    """The files and folders to pack. Links are followed, unless they lead to an ancestor."""
    paths = [folder / name for name in sorted(os.listdir(folder)) if name not in ALWAYS_IGNORED]
    ignore_files = [folder / name for name in IGNORE_FILES if folder / name in paths]
    rules = rules + [(folder, _read_ignore_file(file)) for file in ignore_files]
    ancestors = ancestors | {folder.resolve()}
    for path in paths:
        if _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in ancestors and not _is_virtualenv(path):
            yield path
            yield from _walk(path, rules, ancestors)


def _is_virtualenv(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists()


def _read_ignore_file(path: Path) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(path.read_text("utf-8-sig", "replace").splitlines())
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def _is_ignored(path: Path, rules: Rules) -> bool:
    """As in git, the innermost ignore file that has a matching pattern decides."""
    slash = "/" if path.is_dir() else ""
    for folder, patterns in reversed(rules):
        name = os.fsencode(path.relative_to(folder)).decode(
            errors="replace"
        )  # as patterns are read
        ignored = patterns.check_file(name + slash).include
        if ignored is not None:
            return ignored
    return False


def _name_of(path: Path, folder: Path) -> str:
    name = os.fsencode(path.relative_to(folder))
    try:
        return name.decode()
    except UnicodeError:
        raise BadInput(
            f"working directory: {name.decode(errors='backslashreplace')} is not named in UTF-8;"
            " rename it, or list it in .raykornignore"
        ) from None


def _too_large(folder: Path, sizes: dict[Path, int], limit: str) -> BadInput:
    largest = max(sizes, key=sizes.__getitem__)
    return BadInput(
        f"working directory: {folder} has more than the limit of {limit}; the largest file is"
        f" {largest.relative_to(folder)}. List what tasks do not need in .raykornignore"
    )
