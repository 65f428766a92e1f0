"""Particles, orbits and iterated maps."""

import math

import numpy as np

from benchmarks.science import program


@program(lambda random: (random.standard_normal((200, 3)), np.zeros((200, 3)), 20))
def bodies_by_pairs(x, v, steps):
    n = len(x)
    for _ in range(steps):
        for i in range(n):
            ax = ay = az = 0.0
            for j in range(n):
                dx, dy, dz = x[j, 0] - x[i, 0], x[j, 1] - x[i, 1], x[j, 2] - x[i, 2]
                squared = dx * dx + dy * dy + dz * dz + 0.01
                pull = 1 / (squared * math.sqrt(squared))
                ax += pull * dx
                ay += pull * dy
                az += pull * dz
            v[i, 0] += 1e-3 * ax
            v[i, 1] += 1e-3 * ay
            v[i, 2] += 1e-3 * az
        x += 1e-3 * v
    return x


@program(lambda random: (random.standard_normal((200, 3)), np.zeros((200, 3)), 50))
def bodies_by_arrays(x, v, steps):
    for _ in range(steps):
        apart = x[None, :, :] - x[:, None, :]
        pull = ((apart**2).sum(axis=2) + 0.01) ** -1.5
        v += 1e-3 * (apart * pull[:, :, None]).sum(axis=1)
        x += 1e-3 * v
    return x


@program(lambda random: (np.array([1.0, 0.0]), 20_000))
def oscillator(y, steps):
    def slope(y):
        return np.array([y[1], 0.5 * (1 - y[0] ** 2) * y[1] - y[0]])

    path, dt = np.empty((steps, 2)), 1e-3
    for i in range(steps):
        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        k4 = slope(y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path[i] = y
    return path


@program(lambda random: (np.linspace(-2, 0.6, 300), np.linspace(-1.1, 1.1, 200), 200))
def mandelbrot(xs, ys, limit):
    counts = np.zeros((len(ys), len(xs)), np.int64)
    for i in range(len(ys)):
        for j in range(len(xs)):
            z, c, n = 0j, complex(xs[j], ys[i]), 0
            while n < limit and abs(z) <= 2:
                z = z * z + c
                n += 1
            counts[i, j] = n
    return counts


@program(lambda random: (random.uniform(0, 6, 100_000), random.uniform(0, 0.8, 100_000)))
def kepler(means, eccentricities):
    angles = np.empty_like(means)
    for i in range(len(means)):
        angle, e = means[i], eccentricities[i]
        for _ in range(50):
            step = (angle - e * math.sin(angle) - means[i]) / (1 - e * math.cos(angle))
            angle -= step
            if abs(step) < 1e-12:
                break
        angles[i] = angle
    return angles


@program(lambda random: (random.standard_normal(500_000), 0.95))
def smoothing(x, keep):
    y = np.empty_like(x)
    level = 0
    for t, value in enumerate(x):
        level = keep * level + (1 - keep) * max(value, 0)
        y[t] = level
    return y
