"""A check of the data raises its own error, at the caller's line, wherever the code came from."""

import numpy as np
import pytest

import fusery as fy
from fusery.errors import LinAlgError
from fusery.graph import ops, origin
from fusery.graph.primitives import Input


def roots(line):
    x = Input("x", fy.Spec((fy.Dim("n", 3, min=0),)))()
    with origin(line):
        checked = ops.ensure(x, ops.compare("ge", x, 0), LinAlgError, "it is negative")
    return fy.Graph([ops.unary("sqrt", checked)])


def test_it_raises_from_a_build_a_tag_and_a_file(site, tmp_path):
    client = site.client()
    client.compile(roots("theirs.py:1"))
    build = client.compile(roots("ours.py:7"))
    assert build.cached
    client.tag("roots:prod", build)
    build.save(tmp_path / "roots.fsy")
    for run in (build.load(), fy.load("roots:prod"), fy.load(tmp_path / "roots.fsy")):
        with pytest.raises(np.linalg.LinAlgError, match=r"^ours\.py:7: it is negative"):
            run(np.float32([1, -4, 9]))
        assert run(np.float32([1, 4, 9])).tolist() == [1, 2, 3]
        assert run(np.float32([])).size == 0


def invert(a):
    return np.linalg.inv(a)


@pytest.mark.slow
def test_a_singular_matrix_raises_under_grad(site, tmp_path):
    def total(a):
        return invert(a - 2).sum()

    graph = fy.trace(fy.grad(total), np.eye(1))
    site.client().compile(graph).save(tmp_path / "total.fsy")
    run = fy.load(tmp_path / "total.fsy")
    line = invert.__code__.co_firstlineno + 1
    with pytest.raises(
        np.linalg.LinAlgError, match=rf"^test_assertions\.py:{line}: Singular matrix"
    ):
        run(np.array([[2.0]]))
    np.testing.assert_allclose(run(np.array([[3.0]])), [[-1]])
