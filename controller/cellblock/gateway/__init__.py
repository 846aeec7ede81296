"""Talking to a gateway that is running."""
