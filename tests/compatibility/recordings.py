"""The folders under releases/, each of which holds what was recorded of one release."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml

RELEASES = Path(__file__).parent / "releases"


@dataclass
class Recording:
    folder: Path

    @property
    def commit(self):
        return self.folder.name

    @cached_property
    def answers(self):
        """What the release said about its state folder. `record.py` lists the keys."""
        return json.loads((self.folder / "answers.json").read_text())

    def interface(self, part):
        return yaml.safe_load((self.folder / "interface" / f"{part}.yaml").read_text())

    def copy_to(self, folder):
        """Copy the state folder, and the files that `up` and `simulate` read.

        The copies get the present time, since logs and uploads expire by their modification time,
        and their owner may write to them even if the checkout is read-only.
        """
        for source in sorted((self.folder / "stored").rglob("*")):
            target = folder / source.relative_to(self.folder / "stored")
            if source.is_dir():
                target.mkdir(mode=0o700, exist_ok=True)
            else:
                shutil.copyfile(source, target)


def recordings():
    """Oldest first."""
    found = [Recording(folder) for folder in RELEASES.iterdir() if folder.is_dir()]
    assert found, f"there is no release in {RELEASES}"
    return sorted(found, key=lambda recording: recording.answers["stopped"])
