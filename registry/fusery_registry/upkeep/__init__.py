"""Keeping a registry sound: reaping jobs, verifying and collecting garbage."""
