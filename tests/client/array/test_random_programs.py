"""Seeded random indices, chains of views and einsum subscripts, against NumPy."""

import numpy as np
import pytest

import fusery as fy
from tests.numpy_checks import assert_same, check, in_numpy, interpreted

X = np.arange(72.0).reshape(3, 4, 2, 3)


def random_index(rng):
    def bound():
        return rng.choice([None, *range(-4, 5)])

    makers = [
        lambda: int(rng.integers(-2, 2)),
        lambda: slice(bound(), bound(), rng.choice([None, 2, -1, -2])),
        lambda: slice(None),
        lambda: None,
        lambda: ...,
        lambda: rng.permutation(2),
        lambda: rng.permutation(2)[:, None] - 1,
        lambda: np.array(1),
        lambda: rng.random(3) < 0.6,
    ]
    return tuple(makers[i]() for i in rng.integers(len(makers), size=rng.integers(1, 5)))


def test_indices():
    rng = np.random.default_rng(0)
    for _ in range(400):
        key = random_index(rng)

        def read_and_write(x, key=key):
            written, filled, added = x.copy(), x.copy(), x.copy()
            written[key] = -x[key]
            filled[key] = 0.5
            np.add.at(added, key, x[key])
            return x[key], written, filled, added

        try:
            X[key]
        except IndexError:
            with pytest.raises(fy.FuseryError):
                interpreted(read_and_write, X)
        else:
            check(read_and_write, X, label=str(key))


STEPS = [
    lambda v: v.T,
    lambda v: v[::-1],
    lambda v: v[..., ::2],
    lambda v: v[1:] if len(v) > 1 else v[None],
    lambda v: v[-1] if v.ndim > 1 else v[:, None],
    lambda v: v.reshape(-1),
    lambda v: v.reshape(len(v), -1),
    lambda v: v.ravel(),
    lambda v: np.moveaxis(v, 0, -1),
    lambda v: v + 1,
    lambda v: v.copy(),
    lambda v: v.astype("f8"),
    lambda v: np.concatenate([v, v]),
    lambda v: v[..., [0, -1]],
    lambda v: v.cumsum(0),
    lambda v: np.ascontiguousarray(v),
]


def test_a_write_reaches_what_it_does_in_numpy_or_is_refused():
    rng, refused = np.random.default_rng(1), 0
    for _ in range(400):
        steps = rng.integers(len(STEPS), size=4).tolist()

        def program(x, steps=steps, target=int(rng.integers(5))):  # noqa: B008
            chain = [x.copy()]
            for step in steps:
                chain.append(STEPS[step](chain[-1]))
            chain[target] *= -2
            return chain

        try:
            result = interpreted(program, X)
        except fy.FuseryError as error:
            assert "layout" in error.message
            refused += 1
        else:
            assert_same(result, in_numpy(program, X), label=str(steps))
    assert refused < 40


def test_einsum():
    rng = np.random.default_rng(2)
    for _ in range(200):
        sizes = dict(zip("abcde", rng.choice([0, 1, 2, 2, 3, 3, 4], 5)))
        inputs = ["".join(rng.choice([*sizes], rng.integers(4))) for _ in range(rng.integers(1, 5))]
        letters = rng.permutation(sorted(set("".join(inputs))))
        subscripts = f"{','.join(inputs)}->{''.join(letters[: rng.integers(4)])}"
        arrays = [rng.integers(-3, 4, [sizes[letter] for letter in term]) for term in inputs]
        check(lambda *xs, s=subscripts: np.einsum(s, *xs), *arrays, label=subscripts)


def test_einsum_takes_the_cheap_order():
    big = fy.Spec((500, 500))
    graph = fy.trace(lambda a, b, v: np.einsum("ij,jk,k->i", a, b, v), big, big, fy.Spec(500))
    assert [node.spec.size for node in graph.nodes if node.op.tag == "matmul"] == [500, 500]
