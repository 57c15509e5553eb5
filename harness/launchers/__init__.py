"""How one program is started on this machine: as it is, under qemu, in a container, or by a Python."""
