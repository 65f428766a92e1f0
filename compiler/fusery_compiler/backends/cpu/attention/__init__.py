"""Attention as one pass over the keys, written in vectors, since linalg cannot express it."""
