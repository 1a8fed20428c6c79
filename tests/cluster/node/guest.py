"""Boots Debian's kernel under QEMU, with no network, to run `in_guest.py` on the shipped code."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from raykorn.cluster.node.shipping import node_code
from tests.support import cannot_run, need

KERNEL = Path(__file__).parents[3] / "build" / "vmlinuz"
PYTHON = Path(sys.executable).resolve()
UNUSED = (
    "site-packages",
    "test",
    "idlelib",
    "tkinter",
    "ensurepip",
    "lib2to3",
    "config-*",
    "*.opt-*",
)
INIT = f"""#!/busybox sh
/busybox mkdir -p /bin /proc /sys /dev /tmp
/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo '+cpu +memory' >/sys/fs/cgroup/cgroup.subtree_control  # as systemd does
LD_LIBRARY_PATH={sysconfig.get_config_var("LIBDIR")} {PYTHON} -S /in_guest.py
poweroff -f
"""


def run(folder):
    """What the guest has found."""
    need("qemu-system-x86_64")
    need("busybox")
    if not KERNEL.exists():
        cannot_run("there is no kernel; `make build/vmlinuz` fetches Debian's")
    _fill(root := folder / "root")
    with (folder / "initrd").open("wb") as archive:
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        cpio = ["busybox", "cpio", "-o", "-H", "newc"]
        subprocess.run(cpio, input=names.encode(), stdout=archive, cwd=root, check=True)
    machine = ["-m", "1024", "-nographic", "-no-reboot", "-nic", "none"]
    boot = [
        "-kernel",
        KERNEL,
        "-initrd",
        folder / "initrd",
        "-append",
        "console=ttyS0 loglevel=1 panic=-1",
    ]
    console = subprocess.run(
        ["qemu-system-x86_64", *machine, *boot],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=280,
    ).stdout.decode(errors="replace")
    line = re.search(r"FOUND (.*)", console)
    assert line, console
    return json.loads(line[1])


def _fill(root):
    def copy(path, target=None):
        target = root / (target or str(path).lstrip("/"))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)

    library = Path(sysconfig.get_path("stdlib"))
    ignore = shutil.ignore_patterns(*UNUSED)
    shutil.copytree(library, root / library.relative_to("/"), ignore=ignore)
    busybox = shutil.which("busybox")
    programs = [PYTHON, busybox, *library.glob("lib-dynload/*.so")]
    needed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for path in {PYTHON, *re.findall(r"(/\S+) \(0x", needed)}:
        copy(path)
    copy(busybox, "busybox")
    copy(Path(__file__).with_name("in_guest.py"), "in_guest.py")
    for name, source in node_code().items():
        (root / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "code" / name).write_bytes(source)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
