"""A self-hosted sandbox where AI agents run Python."""
