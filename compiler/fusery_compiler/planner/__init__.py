"""From an optimised graph to kernels and the memory that they work in."""
