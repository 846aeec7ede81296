"""Sessions: kernels that keep their state between calls, and the pool that they live in."""
