"""Asking for a build, waiting for it, and fetching what it is made of."""
