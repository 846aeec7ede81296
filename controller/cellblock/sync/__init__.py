"""Keeps the host's folder and the sandbox's volume in step. docs/sync.md explains how."""
