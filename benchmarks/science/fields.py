"""Stencils, fluids and spectra."""

import numpy as np

from benchmarks.science import program


@program(lambda random: (random.random((300, 300)), 200))
def heat(u, steps):
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    return u


@program(lambda random: (random.random(4000), 2000))
def wave(u, steps):
    before = u.copy()
    for _ in range(steps):
        after = np.zeros_like(u)
        after[1:-1] = 2 * u[1:-1] - before[1:-1] + 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
        before, u = u, after
    return u


@program(lambda random: (random.random((200, 200)), 20))
def gauss_seidel(u, sweeps):
    n, m = u.shape
    for _ in range(sweeps):
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j + 1] + u[i, j - 1])
    return u


@program(lambda random: (*random.random((3, 200, 240)), 100))
def maxwell(ex, ey, hz, steps):
    for t in range(steps):
        ey[0, :] = np.sin(0.1 * t)
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return hz


@program(lambda random: (65, 0.05, 1e-4))
def driven_cavity(n, viscosity, tolerance):
    h = 1 / (n - 1)
    dt = 0.2 * h * h / viscosity
    psi, w = np.zeros((n, n)), np.zeros((n, n))
    change = 1.0
    while change > tolerance:
        around = psi[2:, 1:-1] + psi[:-2, 1:-1] + psi[1:-1, 2:] + psi[1:-1, :-2]
        psi[1:-1, 1:-1] = 0.25 * (around + h * h * w[1:-1, 1:-1])
        w[-1, :] = -2 * psi[-2, :] / h**2 - 2 / h
        w[0, :] = -2 * psi[1, :] / h**2
        w[:, 0] = -2 * psi[:, 1] / h**2
        w[:, -1] = -2 * psi[:, -2] / h**2
        u = (psi[2:, 1:-1] - psi[:-2, 1:-1]) / (2 * h)
        v = (psi[1:-1, :-2] - psi[1:-1, 2:]) / (2 * h)
        drift = (u * (w[1:-1, 2:] - w[1:-1, :-2]) + v * (w[2:, 1:-1] - w[:-2, 1:-1])) / (2 * h)
        spread = w[2:, 1:-1] + w[:-2, 1:-1] + w[1:-1, 2:] + w[1:-1, :-2] - 4 * w[1:-1, 1:-1]
        step = dt * (viscosity * spread / h**2 - drift)
        w[1:-1, 1:-1] += step
        change = np.abs(step).max()
    return psi


@program(lambda random: (random.standard_normal((256, 256)),))
def spectral_poisson(f):
    k = 2 * np.pi * np.fft.fftfreq(f.shape[0])
    squares = k[:, None] ** 2 + k[None, :] ** 2
    squares[0, 0] = 1
    return np.fft.ifft2(np.fft.fft2(f) / squares).real


@program(lambda random: (np.exp(-(np.linspace(-8, 8, 2048) ** 2)) + 0j, 200))
def split_step(psi, steps):
    phase = np.exp(-0.5j * 0.01 * (np.fft.fftfreq(len(psi)) * 100) ** 2)
    for _ in range(steps):
        psi = np.fft.ifft(phase * np.fft.fft(psi))
        psi = psi * np.exp(0.01j * np.abs(psi) ** 2)
    return psi
