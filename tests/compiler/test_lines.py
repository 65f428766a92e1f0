import numpy as np
import pytest

import fusery as fy
from fusery_compiler.backends.cpu.nests import nest_of
from fusery_compiler.passes import optimize
from tests.compiling import check_compiled, stages_of

RNG = np.random.default_rng(0)


def group_norm(x, gain):
    """Of pixels with their channels last, in eight groups."""
    y = x.reshape(x.shape[0], x.shape[1], 8, x.shape[2] // 8)
    y = y - y.mean((1, 3), keepdims=True)
    return (y / np.sqrt((y * y).mean((1, 3), keepdims=True) + 1e-5)).reshape(x.shape) * gain


def operands(channels, dtype="f4", pixels=700):
    x = RNG.standard_normal((2, pixels, channels)) + np.arange(channels) / channels
    return x.astype(dtype), RNG.standard_normal(channels).astype(dtype)


@pytest.mark.parametrize("channels", [16, 40, 128])
def test_the_groups_of_a_pixel_are_one_line(channels):
    x, gain = operands(channels)
    graph = fy.trace(group_norm, x, gain)
    heavy = [nest_of(s, s.sizes) for s in stages_of(graph) if np.prod(s.sizes) > x.size // 2]
    assert {nest.along.size for nest in heavy} == {channels}
    check_compiled(graph, x, gain)


def test_groups_of_an_open_image_have_a_gradient():
    def loss(x, gain):
        return (group_norm(x, gain) * x).sum()

    x, gain = operands(24, "f8")
    pixels = fy.Spec((fy.Dim("batch", 4), fy.Dim("pixels", 4096), 24), "f8")
    graph = fy.trace(fy.grad(loss, argnums=(0, 1)), pixels, gain)
    for part in (x, x[:1, :3]):
        check_compiled(optimize(graph), part, gain)


def test_the_extremes_of_groups_are_exact():
    x = RNG.integers(-30_000, 30_000, (500, 9, 3)).astype("i2")
    check_compiled(fy.trace(lambda x: x - x.max((0, 2), keepdims=True), x), x)
