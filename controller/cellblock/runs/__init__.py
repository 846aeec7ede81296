"""Running cells in a session: the one loop over them, and the result that tells what happened."""
