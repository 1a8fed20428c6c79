import io
import os
import zipfile

import pytest

from raykorn.cluster.client import packing
from raykorn.cluster.node import archives
from raykorn.protocol.errors import BadInput


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def packed_names(folder):
    found = zipfile.ZipFile(io.BytesIO(packing.pack(folder))).namelist()
    return [name for name in found if not name.endswith(("/", "ignore"))]


def test_what_git_would_ignore_is_left_out(tmp_path):
    ignores = {
        ".gitignore": "\ufeff*.pt\r\ndata/\r\n",
        ".raykornignore": "!small.pt",
        "a/.gitignore": "/x",
    }
    ignored = ["big.pt", "data/rows", "a/x", ".git/HEAD", "env/pyvenv.cfg", "a/__pycache__/m.pyc"]
    write_files(tmp_path, ignores | dict.fromkeys([*ignored, "a/été.py", "small.pt", "x"], ""))
    assert packed_names(tmp_path) == ["a/été.py", "small.pt", "x"]


def test_links_are_followed_but_not_in_cycles_and_pipes_are_left_out(tmp_path):
    write_files(tmp_path, {"project/main.py": "", "library/util.py": ""})
    for name, target in {"lib": "../library", "loop": ".", "dangling": "nowhere"}.items():
        (tmp_path / "project" / name).symlink_to(target)
    os.mkfifo(tmp_path / "project" / "pipe")
    assert packed_names(tmp_path / "project") == ["lib/util.py", "main.py"]


def test_unchanged_files_make_the_same_bytes(tmp_path):
    write_files(tmp_path, {"main.py": "1"})
    first = packing.pack(tmp_path)
    os.utime(tmp_path / "main.py", ns=(0, (tmp_path / "main.py").stat().st_mtime_ns))
    assert packing.pack(tmp_path) == first


def test_names_modes_and_times_arrive_as_they_were(tmp_path):
    modes = {"key": 0o600, "a b/é\\$x\n.sh": 0o750, "-ro ": 0o444, "a b": 0o710, "empty": 0o775}
    write_files(source := tmp_path / "source", dict.fromkeys(list(modes)[:3], "text"))
    (source / "empty").mkdir()
    for number, (name, mode) in enumerate(modes.items()):
        (source / name).chmod(mode)
        os.utime(source / name, ns=(0, number * 777_777_777_777_777_777))
    (tmp_path / "zip").write_bytes(packing.pack(source))
    archives.unpack(tmp_path / "zip", tmp_path / "copy")

    def described(folder):
        paths = folder.rglob("*")
        return {p.relative_to(folder): (p.stat().st_mode, p.stat().st_mtime_ns) for p in paths}

    assert described(tmp_path / "copy") == described(source)


@pytest.mark.parametrize("pattern", [b"*.csv", b"menu-caf\xe9.csv"])
def test_a_name_that_is_not_utf8_is_refused_by_that_name_unless_it_is_ignored(tmp_path, pattern):
    write_files(
        tmp_path, {"innocent": "", os.fsdecode(b"menu-caf\xe9.csv"): "", ".gitignore": "*.x"}
    )
    with pytest.raises(BadInput, match=r"menu-caf\\xe9.csv is not named in UTF-8"):
        packing.pack(tmp_path)
    (tmp_path / ".gitignore").write_bytes(pattern)
    assert packed_names(tmp_path) == ["innocent"]


def test_a_folder_too_large_is_refused_before_it_is_read_and_the_largest_file_is_named(tmp_path):
    write_files(tmp_path, {"main.py": "1", "data/huge": ""})
    os.truncate(tmp_path / "data" / "huge", 2**40)
    with pytest.raises(BadInput, match="limit of 1Gi; the largest file is data/huge"):
        packing.pack(tmp_path)
    with pytest.raises(BadInput, match="missing: No such file"):
        packing.pack(tmp_path / "missing")
