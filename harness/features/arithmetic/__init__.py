"""Compare a device's arithmetic with the CPU's."""
