"""The standard file descriptors, which a parent may have closed."""

import os


def open_standard_descriptors() -> None:
    """Open /dev/null on each closed one. Otherwise a log or a pipe would take its number and receive its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
