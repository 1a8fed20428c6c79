"""Joins a cluster that Raykorn did not start, ships a folder to it, and leaves it as it was."""

from pathlib import Path

from plain_ray import PlainRay

WHERE = "pwd; ls crunch.py; python -c 'import raykorn' 2>&1 | tail -1"

with PlainRay() as ray:
    for name, cpus in (("head", 0), ("left", 1), ("right", 1)):
        ray.add(name, cpus)
    ray.raykorn("up", "--config", "ray-config.yaml")
    try:
        print(ray.raykorn("nodes"))
        here = Path(__file__).absolute().parent
        print(ray.raykorn("run", "--gang", "--count", 2, "--working-dir", here, "sh", "-c", WHERE))
    finally:
        print(ray.raykorn("down"))
    raylets = [process for process in ray.processes() if process.name() == "raylet"]
    folders = list(ray.folder.glob("*/raykorn-*"))
    print(f"{len(raylets)} nodes still run, with {len(folders)} folders of ours")
