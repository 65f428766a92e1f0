"""Products in register tiles, written in vectors.

A tile fetches ahead, masks its edge and finishes its results in registers, for none of which linalg
has a word. The schedule still chooses its height and how far it is unrolled.
"""
