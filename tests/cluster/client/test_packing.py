import io
import os
import zipfile

import pytest

from raykorn.cluster.client import packing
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


def test_the_same_files_make_the_same_bytes(tmp_path):
    write_files(tmp_path, {"main.py": "1"})
    first = packing.pack(tmp_path)
    os.utime(tmp_path / "main.py", (0, 0))
    assert packing.pack(tmp_path) == first


def test_a_folder_too_large_is_refused_before_it_is_read_and_the_largest_file_is_named(tmp_path):
    write_files(tmp_path, {"main.py": "1", "data/huge": ""})
    os.truncate(tmp_path / "data" / "huge", 2**40)
    with pytest.raises(BadInput, match="limit of 1Gi; the largest file is data/huge"):
        packing.pack(tmp_path)
    with pytest.raises(BadInput, match="missing: No such file"):
        packing.pack(tmp_path / "missing")
