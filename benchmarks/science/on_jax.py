"""The programs as JAX's users rewrite them. One that is missing here has only scalar steps, which
JAX runs far behind Numba. Python's numbers are static arguments."""

import jax
import jax.numpy as jnp
from jax import lax

jax.config.update("jax_enable_x64", True)


def repeat(steps, step, state):
    return lax.fori_loop(0, steps, lambda _, each: step(each), state)


def around(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def cholesky(A):
    index = jnp.arange(len(A))

    def column(j, L):
        rest = A[:, j] - L @ L[j]
        return L.at[:, j].set(jnp.where(index >= j, rest / jnp.sqrt(rest[j]), 0))

    return lax.fori_loop(0, len(A), column, jnp.zeros_like(A))


def pivoted_lu(A):
    index = jnp.arange(len(A))

    def eliminate(k, A):
        p = jnp.argmax(jnp.where(index >= k, jnp.abs(A[:, k]), -1))
        A = A.at[jnp.array([k, p])].set(A[jnp.array([p, k])])
        factors = jnp.where(index > k, A[:, k] / A[k, k], 0)
        A = A - jnp.outer(factors, jnp.where(index > k, A[k], 0))
        return A.at[:, k].set(jnp.where(index > k, factors, A[:, k]))

    return lax.fori_loop(0, len(A) - 1, eliminate, A)


def forward_substitution(L, b):
    return lax.fori_loop(
        0, len(b), lambda i, x: x.at[i].set((b[i] - L[i] @ x) / L[i, i]), jnp.zeros_like(b)
    )


def gram_schmidt(A):
    index = jnp.arange(A.shape[1])

    def step(A, k):
        q = A[:, k] / jnp.linalg.norm(A[:, k])
        row = jnp.where(index >= k, q @ A, 0)
        return A - jnp.outer(q, row), row

    return lax.scan(step, A, index)[1]


def tridiagonal(lower, diagonal, upper, x):
    def down(last, row):
        factor = row[0] / last[0]
        new = row[1] - factor * last[1], row[2], row[3] - factor * last[2]
        return new, new

    def up(after, row):
        x = (row[2] - row[1] * after) / row[0]
        return x, x

    _, rows = lax.scan(down, (1.0, 0.0, 0.0), (lower, diagonal, upper, x))
    return lax.scan(up, 0.0, rows, reverse=True)[1]


def conjugate_gradients(A, b):
    def step(state):
        x, r, p, size = state
        Ap = A @ p
        alpha = size / (p @ Ap)
        r = r - alpha * Ap
        return x + alpha * p, r, r + r @ r / size * p, r @ r

    return lax.while_loop(lambda s: jnp.sqrt(s[3]) > 1e-10, step, (0 * b, b, b, b @ b))[0]


def sparse_product(starts, columns, values, x):
    count = len(starts) - 1
    rows = jnp.repeat(jnp.arange(count), jnp.diff(starts), total_repeat_length=len(values))
    return jax.ops.segment_sum(values * x[columns], rows, count, indices_are_sorted=True)


sparse_rows, library_solve = sparse_product, jnp.linalg.solve


def heat(u, steps):
    return repeat(steps, lambda u: u.at[1:-1, 1:-1].add(0.2 * (around(u) - 4 * u[1:-1, 1:-1])), u)


def wave(u, steps):
    def step(state):
        before, u = state
        return u, jnp.pad(2 * u[1:-1] - before[1:-1] + 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2]), 1)

    return repeat(steps, step, (u, u))[1]


def maxwell(ex, ey, hz, steps):
    def step(t, fields):
        ex, ey, hz = fields
        ey = ey.at[0].set(jnp.sin(0.1 * t)).at[1:].add(-0.5 * (hz[1:] - hz[:-1]))
        ex = ex.at[:, 1:].add(-0.5 * (hz[:, 1:] - hz[:, :-1]))
        curl = ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1]
        return ex, ey, hz.at[:-1, :-1].add(-0.7 * curl)

    return lax.fori_loop(0, steps, step, (ex, ey, hz))[2]


def driven_cavity(n, viscosity, tolerance):
    h = 1 / (n - 1)
    dt = 0.2 * h * h / viscosity

    def advance(state):
        psi, w, _ = state
        psi = jnp.pad(0.25 * (around(psi) + h * h * w[1:-1, 1:-1]), 1)
        wall = -2 * psi / h**2
        w = w.at[-1].set(wall[-2] - 2 / h).at[0].set(wall[1])
        w = w.at[:, 0].set(wall[:, 1]).at[:, -1].set(wall[:, -2])
        u = (psi[2:, 1:-1] - psi[:-2, 1:-1]) / (2 * h)
        v = (psi[1:-1, :-2] - psi[1:-1, 2:]) / (2 * h)
        drift = (u * (w[1:-1, 2:] - w[1:-1, :-2]) + v * (w[2:, 1:-1] - w[:-2, 1:-1])) / (2 * h)
        step = dt * (viscosity * (around(w) - 4 * w[1:-1, 1:-1]) / h**2 - drift)
        return psi, w.at[1:-1, 1:-1].add(step), jnp.abs(step).max()

    still = jnp.zeros((n, n))
    return lax.while_loop(lambda state: state[2] > tolerance, advance, (still, still, 1.0))[0]


def spectral_poisson(f):
    k = 2 * jnp.pi * jnp.fft.fftfreq(len(f))
    return jnp.fft.ifft2(jnp.fft.fft2(f) / (k[:, None] ** 2 + k**2).at[0, 0].set(1)).real


def split_step(psi, steps):
    phase = jnp.exp(-0.5j * 0.01 * (jnp.fft.fftfreq(len(psi)) * 100) ** 2)

    def step(psi):
        psi = jnp.fft.ifft(phase * jnp.fft.fft(psi))
        return psi * jnp.exp(0.01j * jnp.abs(psi) ** 2)

    return repeat(steps, step, psi)


def bodies_by_arrays(x, v, steps):
    def step(state):
        x, v = state
        apart = x[None] - x[:, None]
        pull = lax.rsqrt((apart**2).sum(2) + 0.01) ** 3
        v = v + 1e-3 * (apart * pull[:, :, None]).sum(1)
        return x + 1e-3 * v, v

    return repeat(steps, step, (x, v))[0]


bodies_by_pairs = bodies_by_arrays


def oscillator(y, steps):
    def slope(y):
        return jnp.array([y[1], 0.5 * (1 - y[0] ** 2) * y[1] - y[0]])

    def step(y, _, dt=1e-3):
        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + dt * k3))
        return y, y

    return lax.scan(step, y, length=steps)[1]


def mandelbrot(xs, ys, limit):
    def count(c):
        def inside(state):
            return (state[1] < limit) & (jnp.abs(state[0]) <= 2)

        return lax.while_loop(inside, lambda s: (s[0] * s[0] + c, s[1] + 1), (0j, 0))[1]

    return jax.vmap(jax.vmap(count))(xs + 1j * ys[:, None])


def kepler(means, eccentricities):
    def improve(state):
        angle, e = state[0], eccentricities
        step = (angle - e * jnp.sin(angle) - means) / (1 - e * jnp.cos(angle))
        return angle - step, jnp.abs(step).max()

    return lax.while_loop(lambda state: state[1] >= 1e-12, improve, (means, 1.0))[0]


def smoothing(x, keep):
    return lax.scan(lambda last, v: (keep * last + (1 - keep) * jnp.maximum(v, 0),) * 2, 0.0, x)[1]


def knapsack(weights, values, room):
    index = jnp.arange(room + 1)

    def step(best, item):
        taken = jnp.where(index >= item[0], jnp.roll(best, item[0]) + item[1], 0)
        return jnp.maximum(best, taken), None

    return lax.scan(step, jnp.zeros(room + 1), (weights, values))[0]


def shortest_paths(distance):
    return lax.fori_loop(
        0, len(distance), lambda k, d: jnp.minimum(d, d[:, k, None] + d[k]), distance
    )


def viterbi(moves, emissions):
    def forward(score, emitted):
        options = score[:, None] + moves
        return options.max(0) + emitted, options.argmax(0)

    score, came_from = lax.scan(forward, emissions[0], emissions[1:])
    first, rest = lax.scan(lambda s, row: (row[s], s), score.argmax(), came_from, reverse=True)
    return jnp.append(first, rest)


def histogram_2d(x, y, bins):
    i, j = (((each + 3) / 6 * bins).astype(int) for each in (x, y))
    inside = (x >= -3) & (x < 3) & (y >= -3) & (y < 3)
    return jnp.zeros((bins, bins), int).at[i, j].add(inside)
