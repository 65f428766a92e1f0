"""A decoder stays on the fast path, however it is spelled."""

import math

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.graph.spec import BFLOAT16
from fusery.options import Options
from fusery.sizes import dims_in
from fusery_compiler import driver
from tests.compiling import check_results, program_of

TARGET = targets.host(multiplies_bytes=True)
LAYERS, HEADS, KEY_HEADS, SIZE, HIDDEN, WORDS = 2, 4, 2, 34, 200, 75
ROOM = 53  # a prime, so that a loop over a whole cache shows
WIDTH, GROUP = HEADS * SIZE, HEADS // KEY_HEADS
N, AT = fy.Dim("n", 16), fy.Dim("at", ROOM - 1, min=0)
RANDOM = np.random.default_rng(0)
ANGLES = np.outer(np.arange(ROOM), 1e4 ** -np.arange(0, 1, 2 / SIZE)).astype("f")
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)


def normal(*shape, dtype="float32"):
    return RANDOM.normal(0, 0.08, shape).astype(dtype)


def norm(x):
    return x * ((x**2).mean(-1, keepdims=True) + 1e-5) ** -0.5


def softmax(x):
    x -= x.max(-1)[..., None]
    np.exp(x, out=x)
    return x / x.sum(-1)[..., None]


def stacked():
    """Fused bfloat16 weights in stacks, einsum, interleaved angles, and one cache array."""
    shapes = [(WIDTH, HEADS + 2 * KEY_HEADS, SIZE), (HEADS, SIZE, WIDTH), (2, WIDTH, HIDDEN)]
    qkv, out, gated, down = (normal(LAYERS, *x, dtype=BFLOAT16) for x in [*shapes, (HIDDEN, WIDTH)])
    table = normal(WORDS, WIDTH, dtype=BFLOAT16)

    def step(ids, at, cache):
        def rotated(x):
            a, b, cos, sin = x[..., ::2], x[..., 1::2], COS[at:end, None], SIN[at:end, None]
            return np.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)

        n, x = ids.shape[0], table[ids].astype("f")
        end = at + n
        for i in range(LAYERS):
            heads = np.einsum("nd,dhs->nhs", norm(x), qkv[i].astype("f"))
            q, k, v = np.split(heads, [HEADS, HEADS + KEY_HEADS], 1)
            cache[i, 0, at:end], cache[i, 1, at:end] = rotated(k), v
            k, v = (cache[i, j, :end][:, np.arange(HEADS) // GROUP] for j in (0, 1))
            scores = np.einsum("nhs,ths->hnt", rotated(q), k) * SIZE**-0.5
            scores += np.triu(np.full((n, end), -np.inf, "f"), at + 1)
            mixed = np.einsum("hnt,ths->nhs", softmax(scores), v)
            x = x + np.einsum("nhs,hsd->nd", mixed, out[i].astype("f"))
            gate, up = np.einsum("nd,gdf->gnf", norm(x), gated[i].astype("f"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ down[i].astype("f")
        return (norm(x) @ table.astype("f").T)[-1]

    cache = np.zeros((LAYERS, 2, ROOM, KEY_HEADS, SIZE), "f")
    return step, (fy.Spec((N,), "int64"), AT), cache, lambda ids, at: (ids, at)


def batched():
    """A batch axis, weights in dicts, `np.repeat`, traced positions, and a masked half cache."""
    sizes = {"q": WIDTH, "k": KEY_HEADS * SIZE, "v": KEY_HEADS * SIZE, "o": WIDTH}
    sizes |= {"gate": HIDDEN, "up": HIDDEN}
    layers = [
        {name: normal(WIDTH, x) for name, x in sizes.items()} | {"down": normal(HIDDEN, WIDTH)}
        for _ in range(LAYERS)
    ]
    table, head, gain = normal(WORDS, WIDTH), normal(WIDTH, WORDS), 1 + normal(WIDTH, 1)

    def step(ids, positions, cache):
        def rotated(x):
            turned = np.concatenate([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1)
            return x * np.tile(COS, 2)[positions] + turned * np.tile(SIN, 2)[positions]

        x, mask = table[ids], np.where(np.arange(ROOM) > positions[:, None], -1e30, 0).astype("f")
        for w, keys, values in zip(layers, cache["keys"], cache["values"]):
            y, shape = norm(x), (*ids.shape, -1, SIZE)
            q, k, v = (np.dot(y, w[name]).reshape(shape).swapaxes(1, 2) for name in "qkv")
            keys[:, :, positions], values[:, :, positions] = rotated(k), v
            k, v = (np.repeat(each, GROUP, 1).astype("f") for each in (keys, values))
            mixed = softmax(rotated(q) @ k.swapaxes(2, 3) / math.sqrt(SIZE) + mask) @ v
            x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ w["o"]
            gate, up = norm(x) @ w["gate"], norm(x) @ w["up"]
            x = x + (gate * (1 / (1 + np.exp(-gate))) * up) @ w["down"]
        return (30 * np.tanh(norm(x) @ (gain * head) / 30))[:, -1]

    cache = {x: np.zeros((LAYERS, 1, KEY_HEADS, ROOM, SIZE), "float16") for x in ("keys", "values")}
    specs = fy.Spec((1, N), "int64"), fy.Spec((N,), "int64")
    return step, specs, cache, lambda ids, at: (ids[None], at + np.arange(len(ids)))


@pytest.mark.parametrize(("spelling", "products"), [(stacked, 4), (batched, 7)])
def test_products_are_narrow_and_only_attention_reads_the_cache(spelling, products):
    step, specs, cache, _ = spelling()
    graph, seen = fy.quantize(fy.trace(step, *specs, cache, donate_argnums=2), "int4"), {}
    driver.plan_graph(graph, TARGET, Options(), observe=seen.__setitem__)
    kernels = [kernel for kernel in seen["fuse"].run if not kernel.takes_over]
    stages = [stage for kernel in kernels for stage in kernel.stages]
    *inner, head = (stage for stage in stages if stage.kind == "matmul")
    assert [stage.bits for stage in inner] == [4] * products * LAYERS
    assert head.bits and not dims_in(head.sizes)  # it scores the last token alone
    long = [
        stage.kind
        for stage in stages
        if {dim.name for dim in dims_in(stage.sizes)} - {"n"}
        or any(not dims_in([size]) and size % ROOM == 0 for size in stage.sizes)
    ]
    assert long[-LAYERS:] == ["attention"] * LAYERS and len(long) <= LAYERS + 2  # and a mask
    assert len(kernels) <= 14 * LAYERS + 10


@pytest.mark.slow
@pytest.mark.parametrize(("format", "tolerance"), [(None, 1e-3), ("int8", 0.05)])
@pytest.mark.parametrize("spelling", [stacked, batched])
def test_results_are_those_of_numpy(spelling, format, tolerance):
    step, specs, cache, arguments = spelling()
    graph, other = fy.trace(step, *specs, cache, donate_argnums=2), spelling()[2]
    run = program_of(fy.quantize(graph, format) if format else graph, target=TARGET)
    for at, n in ((0, 11), (11, 1), (12, 3)):
        given = arguments(RANDOM.integers(0, WORDS, n), at)
        check_results([run(*given, cache)[0]], [step(*given, other)], tolerance)
