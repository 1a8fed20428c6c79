"""The labels that identify a Ray node. Our launcher sets the first two, and Ray the third."""

NAME_LABEL = "raykorn/node"  # its name in the configuration
BOOT_LABEL = "raykorn/boot"  # when it was started, to tell it from an earlier node of that name
ID_LABEL = "ray.io/node-id"
