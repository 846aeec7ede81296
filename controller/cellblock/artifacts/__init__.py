"""The artifact store, and reading an artifact by pages."""
