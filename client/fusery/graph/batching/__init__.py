"""Computing a function of one example for many at once, which lie along a new first axis."""

from fusery.graph.batching.bodies import mapped, vectorized

__all__ = ["mapped", "vectorized"]
