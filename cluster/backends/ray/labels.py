"""The labels by which a Ray node tells us its name, and which start of that name it is."""

NAME_LABEL = "raykorn/node"
BOOT_LABEL = "raykorn/boot"
ID_LABEL = "ray.io/node-id"
