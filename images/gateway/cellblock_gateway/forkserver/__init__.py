"""The process that kernels are forked from, and that signals, reaps and polices them."""
