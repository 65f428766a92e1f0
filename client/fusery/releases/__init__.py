"""Releases: builds for several targets and shapes, with their names and weights, under a tag."""
