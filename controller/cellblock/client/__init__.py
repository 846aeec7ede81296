"""How a front door reaches a controller: in this process, or over HTTP."""
