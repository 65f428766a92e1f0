"""Compiles procedures, the kernels of light loops, with vectors and threads where they pay."""
