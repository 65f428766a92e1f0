"""Operators that scale, fill in, pick and join features."""

import math

import numpy as np

from fusery.errors import ArgumentError, GraphError
from fusery.graph import Node, ops
from fusery.graph.spec import FLOAT32, FLOAT64
from fusery.onnx import words
from fusery.onnx.call import Call
from fusery.onnx.ml.table import required, rule

words.MOVERS.add("ArrayFeatureExtractor")


@rule("Scaler")
def scaler(op: Call, x: Node) -> Node:
    x = x if x.dtype == FLOAT64 else ops.cast(x, FLOAT32)
    offset, scale = (ops.cast(op.weight(n, required(op, n)), x.dtype) for n in ("offset", "scale"))
    return ops.cast((x - offset) * scale, FLOAT32)


@rule("Normalizer")
def normalizer(op: Call, x: Node) -> Node:
    x, axis = ops.cast(x, FLOAT32), min(1, x.ndim - 1)
    kind = op.choice("norm", "MAX", "L1", "L2")
    if kind == "MAX":  # of the values themselves, and not of their sizes
        numbers = ops.select(ops.compare("eq", x, x), x, np.finfo(FLOAT32).min)
        norm = ops.reduce("max", numbers, [axis], keepdims=True)
    elif kind == "L1":
        norm = ops.reduce("add", ops.unary("abs", x), [axis], keepdims=True)
    else:
        norm = ops.unary("sqrt", ops.reduce("add", x * x, [axis], keepdims=True))
    return x / ops.select(ops.compare("eq", norm, 0), 1, norm)


@rule("Imputer")
def imputer(op: Call, x: Node) -> Node:
    kind = "float" if x.spec.kind == "f" else "int64"
    values, missing = required(op, f"imputed_value_{kind}s"), op[f"replaced_value_{kind}"]
    is_missing = ops.compare("ne", x, x) if math.isnan(missing) else ops.compare("eq", x, missing)
    if isinstance(x.shape[-1], int) and x.shape[-1] != values.size:
        values = values[:1]
    return ops.select(is_missing, ops.cast(op.weight("values", values), x.dtype), x)


@rule("Binarizer")
def binarizer(op: Call, x: Node) -> Node:
    x = ops.ensure(x, ops.compare("eq", x, x), ArgumentError, "Binarizer cannot take NaN")
    numbers = x if x.spec.kind == "f" else ops.cast(x, FLOAT64)
    return ops.cast(ops.compare("gt", numbers, op["threshold"]), x.dtype)


@rule("ArrayFeatureExtractor")
def array_feature_extractor(op: Call, x: Node, indices: Node) -> Node:
    taken = ops.take(x, ops.ravel(indices), -1)
    return taken if x.ndim > 1 else ops.reshape(taken, (1, *taken.shape))


@rule("FeatureVectorizer")
def feature_vectorizer(op: Call, *parts: Node) -> Node:
    """Each part is cut, or filled with zeros, to its width."""
    widths = required(op, "inputdimensions").tolist()
    if len(widths) != len(parts):
        raise GraphError(f"it has {len(parts)} inputs, and dimensions for {len(widths)}")
    columns = []
    for x, width in zip(parts, widths):
        rows, *rest = x.shape if x.ndim > 1 else (1, *x.shape)
        x = ops.reshape(ops.cast(x, FLOAT32), [rows, math.prod(rest)])
        columns.append(ops.pad(x, [0], [width - x.shape[1]]))
    return ops.concat(columns, 1)
