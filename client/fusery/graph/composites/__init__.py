"""The layers of neural networks as functions over nodes, which every front end calls.

They compute in the dtype that they are given, so callers widen half precision first.
"""
