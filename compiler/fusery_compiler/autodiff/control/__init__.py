"""Gradients of loops and branches.

A step is split into a forward half, which also gives some records, and a backward half, which
reads those. A loop keeps its records in tapes, or in checkpoints if the tapes would be too large.
"""
