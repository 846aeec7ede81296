"""One request model and one response model for each operation, shared by every front door."""
