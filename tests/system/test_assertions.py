"""A check of the data raises its own error, at the caller's line, wherever the code came from."""

import numpy as np
import pytest

import fusery as fy
from fusery.errors import LinAlgError
from fusery.graph import ops, origin
from fusery.graph.primitives import Input


def roots(line):
    x = Input("x", fy.Spec((3,)))()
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
