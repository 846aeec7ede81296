"""What runs inside the sandbox's container: a supervisor, the gateway, and the kernels.

The gateway and a kernel are joined by three descriptors that no other process can name: a socket
for Jupyter messages and two pipes for output. So a kernel needs no ports and no threads, which is
what lets it be forked.
"""
