"""The HTTP server."""

from cellblock.frontends.http.server import serve

__all__ = ["serve"]
