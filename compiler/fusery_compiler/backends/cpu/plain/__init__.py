"""Kernels under a user's schedule: whole, as plain linalg, and lowered however they are left."""
