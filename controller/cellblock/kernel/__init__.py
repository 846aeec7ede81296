"""Speaking to one Jupyter kernel: the wire format, a cell's states, and the connection."""
