"""The tools that a model is given, through MCP or plain function calling."""

from cellblock.frontends.tools.dispatch import MAX_MEDIA_BYTES, AsyncTools
from cellblock.frontends.tools.results import ToolResult
from cellblock.frontends.tools.table import TOOLS

__all__ = ["MAX_MEDIA_BYTES", "TOOLS", "AsyncTools", "ToolResult"]
