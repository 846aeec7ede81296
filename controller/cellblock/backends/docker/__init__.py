"""The `docker` backend, which starts the sandbox as a container."""
