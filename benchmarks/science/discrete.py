"""Dynamic programming, bits and counting."""

import numpy as np

from benchmarks.science import program


@program(lambda random: (random.integers(0, 4, 1000), random.integers(0, 4, 1200)))
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    table[:, 0] = np.arange(len(a) + 1)
    table[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            if a[i - 1] == b[j - 1]:
                table[i, j] = table[i - 1, j - 1]
            else:
                table[i, j] = 1 + min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
    return table


@program(lambda random: (random.integers(1, 100, 300), random.random(300), 5000))
def knapsack(weights, values, room):
    best = np.zeros(room + 1)
    for i in range(len(weights)):
        for w in range(room, weights[i] - 1, -1):
            best[w] = max(best[w], best[w - weights[i]] + values[i])
    return best


@program(lambda random: (random.integers(1, 1000, (250, 250)),))
def shortest_paths(distance):
    for k in range(len(distance)):
        distance[:] = np.minimum(distance, distance[:, k : k + 1] + distance[k : k + 1, :])
    return distance


@program(lambda random: (-random.random((64, 64)), -random.random((1000, 64))))
def viterbi(moves, emissions):
    steps, states = emissions.shape
    came_from = np.zeros((steps, states), np.int64)
    score = emissions[0].copy()
    for t in range(1, steps):
        new = np.empty(states)
        for s in range(states):
            options = score + moves[:, s]
            came_from[t, s] = np.argmax(options)
            new[s] = options[came_from[t, s]] + emissions[t, s]
        score = new
    path = np.empty(steps, np.int64)
    path[-1] = np.argmax(score)
    for t in range(steps - 1, 0, -1):
        path[t - 1] = came_from[t, path[t]]
    return path


@program(lambda random: (random.integers(0, 256, 100_000, np.uint8),))
def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ 0xEDB88320 if crc & 1 else crc >> 1
    return crc ^ 0xFFFFFFFF


@program(lambda random: (np.arange(1, 20_000),))
def collatz(starts):
    lengths = np.zeros_like(starts)
    for i in range(len(starts)):
        n = starts[i]
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            lengths[i] += 1
    return lengths


@program(lambda random: (*random.standard_normal((2, 500_000)), 64))
def histogram_2d(x, y, bins):
    counts = np.zeros((bins, bins), np.int64)
    for k in range(len(x)):
        if not (-3 <= x[k] < 3 and -3 <= y[k] < 3):
            continue
        counts[int((x[k] + 3) / 6 * bins), int((y[k] + 3) / 6 * bins)] += 1
    return counts
