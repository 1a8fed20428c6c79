"""A stand-in for NVIDIA's libnvidia-ml.so.1, whose GPUs a test controls through files.

gpus = StandInNvml(tmp_path / "nvml", gpus=2)
cluster.env |= gpus.env  # before `up`
gpus.set(0, 80)
"""

import os
import subprocess
from pathlib import Path

from tests.support import need

FAILS, HANGS, CRASHES = -1, -2, -3  # what `set` takes in place of a percentage


class StandInNvml:
    """Its GPUs are of one model, and idle at first."""

    def __init__(self, folder, gpus):
        need("cc")
        self._folder = folder
        folder.mkdir(parents=True)
        source, library = Path(__file__).with_suffix(".c"), folder / "libnvidia-ml.so.1"
        settings = [f'-DFOLDER="{folder}"', f"-DGPUS={gpus}"]
        subprocess.run(["cc", "-shared", "-fPIC", *settings, "-o", library, source], check=True)
        searched = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {"LD_LIBRARY_PATH": ":".join(searched)}
        for index in range(gpus):
            self.set(index, 0)

    def set(self, index, percent, model=0):
        draft = self._folder / "draft"
        draft.write_text(f"{percent} {model}")
        draft.replace(self._folder / str(index))

    def set_init(self, behaviour):
        """Make `nvmlInit` fail, hang or crash from now on."""
        self.set("init", behaviour)

    def inits(self):
        """How many times `nvmlInit` has been called."""
        calls = self._folder / "inits"
        return calls.stat().st_size if calls.exists() else 0

    @staticmethod
    def uuid(index):
        return f"GPU-{index:08x}-1111-2222-3333-444444444444"
