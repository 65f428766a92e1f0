"""Releases, their weights, and the tags that point at them."""
