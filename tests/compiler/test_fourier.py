"""Fourier transforms: each way to cut one up, their accuracy, and their derivatives."""

import numpy as np
import pytest

import fusery as fy
from fusery.errors import OpenSizeError, ShapeError
from fusery.graph import control
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery_compiler.ir import dialect
from fusery_compiler.passes import optimize
from fusery_compiler.planner.fourier import expand_transforms
from tests.compiling import check_results, plan_of, program_of, run_compiled
from tests.numpy_checks import optimized

RANDOM = np.random.default_rng(0)


def noise(shape, dtype):
    pairs = RANDOM.normal(size=(*shape, 2)).astype(np.finfo(dtype).dtype)
    return pairs.view(dtype)[..., 0].copy()


def check_accuracy(run, name, shape, dtype, **options):
    function, x = getattr(np.fft, name), noise(shape, dtype)
    (ours,) = run(fy.trace(lambda x: function(x, **options), x), x)
    exact = function(x.astype(np.result_type(x, np.longdouble)), **options)
    assert (ours.shape, ours.dtype) == (exact.shape, function(x, **options).dtype)
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact) / np.finfo(dtype).eps
    is_convolved = any(size % prime == 0 for size in (*shape, *ours.shape) for prime in (71, 1009))
    assert error < (6 if is_convolved else 3), (name, shape, dtype)


def expanded(graph, x):
    return interpret(expand_transforms(optimize(graph)), x)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 17, 30, 64, 67, 71, 100, 142, 243, 2310, 4096, 4489])
def test_lengths(size):
    for name, dtype in [("fft", "c16"), ("ifft", "f8"), ("rfft", "f8"), ("irfft", "c16")]:
        check_accuracy(expanded, name, (2, size), dtype, n=size)


@pytest.mark.parametrize("columns", [3, 8, 12, 37, 67, 96])
def test_columns(columns):
    for name, dtype, size in [("fft", "c16", 24), ("rfft", "f4", 10), ("irfft", "c8", 9)]:
        check_accuracy(expanded, name, (2, 7, columns), dtype, n=size, axis=1, norm="ortho")


COMPILED = [
    ("fft", (1 << 16,), "c16"),
    ("ifft", (1 << 20,), "c8"),
    ("fft", (3, 1009), "c16"),
    ("fft", (2, 3**8), "f4"),
    ("fft", (50, 12), "c8"),
    ("irfft", (5, 1501), "c16"),
    ("rfft", (40, 75), "f8"),
    ("fft2", (96, 100), "c16"),
    ("rfftn", (6, 34, 128), "f4"),
    ("irfft2", (30, 37), "c8"),
]


@pytest.mark.parametrize(
    "case",
    [
        ("rfft2", (24, 160), "f8"),
        *(pytest.param(case, marks=pytest.mark.slow) for case in COMPILED),
    ],
    ids=str,
)
def test_compiled(case):
    check_accuracy(run_compiled, *case)


def test_rows_are_one_kernel_and_tables_are_not_in_the_graph():
    graph = fy.trace(lambda z: np.fft.fft(z), fy.Spec((512, 256), "c16"))
    plan = plan_of(graph, target="x86-64-v3")
    (launch,) = plan.run
    assert dialect.read(plan.kernels[launch.kernel]).grid == (512,)
    assert len(graph.to_json()) < 1000 and not plan.constants


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_pairs_are_moved_as_whole_vectors(dtype):
    planes = np.arange(2 * 37).astype(dtype).reshape(2, 37)
    pairs = planes.T.copy()
    graph = fy.trace(lambda a, b: (a.T + 1, b.T + 1), planes, pairs)
    check_results(run_compiled(graph, planes, pairs), [pairs + 1, planes + 1], 0)


def spectra(x):
    z = np.fft.rfft(x, 12) * np.fft.rfftfreq(12, 0.1)
    return np.fft.irfft(z, 9).sum() * np.fft.irfft(z**2)[1, 3] + abs(np.fft.ifft2(z))[2, 1]


def odd_spectra(x):
    return (np.fft.fft(np.fft.rfft(x), norm="ortho") ** 2).imag.sum()


@pytest.mark.parametrize("loss", [spectra, odd_spectra])
def test_derivatives(loss):
    x, step = noise((3, 7), "f8"), 1e-6
    moves = np.eye(x.size).reshape(-1, *x.shape) * step
    slopes = np.array([loss(x + move) - loss(x - move) for move in moves]) / (2 * step)
    np.testing.assert_allclose(optimized(fy.grad(loss), x).ravel(), slopes, 1e-6, 1e-6)
    along = optimized(lambda x, dx: fy.jvp(loss, (x,), (dx,))[1], x, x[::-1])
    np.testing.assert_allclose(along, slopes @ x[::-1].ravel(), 1e-6)


def test_vmap():
    z = noise((3, 4, 5), "c16")
    mapped = optimized(lambda z: fy.vmap(lambda row: np.fft.ifft2(row * 1j), in_axes=1)(z), z)
    check_results([mapped], [np.fft.ifft2(z.swapaxes(0, 1) * 1j)], 1e-14)


@pytest.mark.slow
def test_other_axes_may_be_open():
    def transforms(z):
        return (
            np.fft.fft(z),
            np.fft.rfft(z.real[:, :40], 16, axis=0),
            np.fft.fft(z[:, :96].T, axis=0),
        )

    run = program_of(fy.trace(transforms, fy.Spec((fy.Dim("n", max=40), 2304), "c16")))
    for rows in (1, 21):
        z = noise((rows, 2304), "c16")
        check_results(run(z), transforms(z), 1e-14)


def test_an_open_length_is_refused():
    with pytest.raises(OpenSizeError):
        fy.trace(lambda z: np.fft.fft(z), fy.Spec((fy.Dim("n", max=40),), "c16"))


@pytest.mark.slow
def test_jit_compiles_for_each_length():
    transform = fy.jit(lambda x: np.fft.fftshift(np.fft.fft(x)))
    for size in (4, 5, 6):
        x = noise((size,), "f8")
        check_results([transform(x)], [np.fft.fftshift(np.fft.fft(x))], 1e-14)


@pytest.mark.slow
def test_in_a_loop_under_a_gradient():
    def energy(psi, phase):
        def step(index, node):
            psi = fy.Tensor(node)
            turned = np.fft.ifft(np.exp(1j * phase) * np.fft.fft(psi))
            return True, (turned * np.exp(0.1j * abs(psi) ** 2)).node

        return (fy.Tensor(*control.loop(step, [psi.node], 5))[:9] ** 2).real.sum()

    psi, phase, move = noise((96,), "c16"), noise((96,), "f8"), noise((96,), "f8") * 1e-6
    run = program_of(fy.trace(fy.value_and_grad(energy, 1), psi, phase))
    np.testing.assert_allclose(
        run(psi, phase)[1] @ move, (run(psi, phase + move)[0] - run(psi, phase - move)[0]) / 2, 1e-6
    )


@pytest.mark.parametrize("shape", [(5, 2), (4, 3), (4,)])
def test_an_operand_must_fit(shape):
    with pytest.raises(ShapeError):
        p.Fourier("fft", 0, 4, 1.0).infer(fy.Spec(shape))
