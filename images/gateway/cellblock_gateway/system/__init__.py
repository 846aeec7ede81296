"""What Linux offers that the standard library does not wrap."""
