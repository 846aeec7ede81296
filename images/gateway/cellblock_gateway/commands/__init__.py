"""Work that needs the rights of sandboxed code, and no kernel."""
