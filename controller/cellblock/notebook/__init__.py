"""Notebooks on the host: an editor that needs no kernel, and a runner that does."""
