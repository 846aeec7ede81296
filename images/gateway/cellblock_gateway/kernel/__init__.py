"""The kernel: ipykernel in a process with one thread."""
