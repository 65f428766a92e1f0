"""Graphs with narrow weights; see docs/quantizing.md."""

from fusery.quantization.comparing import quantization_errors
from fusery.quantization.quantizing import quantize

__all__ = ["quantization_errors", "quantize"]
