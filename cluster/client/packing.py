"""Packs a working directory. The same files make the same bytes, and so are uploaded once."""

import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from raykorn.protocol.errors import BadInput
from raykorn.protocol.resources import MEMORY, show_amount
from raykorn.protocol.uploads import MAX_FILES, MAX_UNPACKED, MAX_UPLOAD

IGNORE_FILES = (".gitignore", ".raykornignore")  # the later has the last word
NEVER = (".git", "__pycache__")

Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: Path) -> bytes:
    sizes: dict[Path, int] = {}
    archive = io.BytesIO()
    try:
        for path in _walk(folder, [], set()):
            sizes[path] = path.stat().st_size
            if len(sizes) > MAX_FILES:
                raise _too_much(folder, sizes, f"{MAX_FILES:,} files")
        if sum(sizes.values()) > MAX_UNPACKED:
            raise _too_much(folder, sizes, show_amount(MEMORY, MAX_UNPACKED))
        with zipfile.ZipFile(archive, "w") as files:
            for path in sizes:
                _add(files, path, str(path.relative_to(folder)))
                if archive.tell() > MAX_UPLOAD:
                    raise _too_much(folder, sizes, f"{show_amount(MEMORY, MAX_UPLOAD)} when packed")
    except OSError as error:
        raise BadInput(f"working directory: {error.filename}: {error.strerror}") from None
    except UnicodeError:
        raise BadInput(f"working directory: {str(path)!a} is not named in UTF-8") from None
    return archive.getvalue()


def _walk(folder: Path, rules: Rules, above: set[Path]) -> Iterator[Path]:
    """Files and folders. A link counts as what it points to."""
    paths = [folder / name for name in sorted(os.listdir(folder)) if name not in NEVER]
    rules = [*rules, *((folder, _read(folder / n)) for n in IGNORE_FILES if folder / n in paths)]
    above = above | {folder.resolve()}
    for path in paths:
        if _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above and not (path / "pyvenv.cfg").exists():
            yield path
            yield from _walk(path, rules, above)


def _read(path: Path) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(path.read_text("utf-8-sig", "replace").splitlines())
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def _is_ignored(path: Path, rules: Rules) -> bool:
    slash = "/" * path.is_dir()
    verdicts = (
        spec.check_file(f"{path.relative_to(at)}{slash}").include for at, spec in rules[::-1]
    )
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _add(files: zipfile.ZipFile, path: Path, name: str) -> None:
    entry = zipfile.ZipInfo(name + "/" * path.is_dir())
    entry.external_attr = (0o755 if path.stat().st_mode & 0o100 else 0o644) << 16
    files.writestr(entry, path.read_bytes() if path.is_file() else b"", zipfile.ZIP_DEFLATED, 1)


def _too_much(folder: Path, sizes: dict[Path, int], limit: str) -> BadInput:
    largest = max(sizes, key=sizes.__getitem__)
    return BadInput(
        f"working directory: {folder} has more than the limit of {limit}; the largest file is"
        f" {largest.relative_to(folder)}. List what tasks do not need in .raykornignore"
    )
