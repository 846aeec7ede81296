"""Jupyter Kernel Gateway, extended to serve forked kernels. It runs under its own uid."""
