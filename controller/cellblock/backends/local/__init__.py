"""The `local` backend, which runs a stock gateway on the host. It is no sandbox."""
