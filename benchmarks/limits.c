// Loops that do nothing but arithmetic, or nothing but move memory. Each runs on one core.

#include <stddef.h>

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 12 };
#endif

enum { LANES = VECTOR_BYTES / sizeof(float), STREAMS = 4 };

typedef float Vector __attribute__((vector_size(VECTOR_BYTES), aligned(4)));

static volatile Vector sink;  // keeps each loop's result alive

// Returns the number of float32 operations done.
double multiply_and_add(size_t repeats) {
    Vector chains[CHAINS], factor = sink * 0 + 0.5f, term = sink * 0 + 1;
    for (int c = 0; c < CHAINS; c++) chains[c] = term * (float)c;
    for (size_t r = 0; r < repeats; r++) {
#pragma unroll
        for (int c = 0; c < CHAINS; c++) chains[c] = chains[c] * factor + term;
    }
    for (int c = 0; c < CHAINS; c++) sink = chains[c];
    return 2.0 * LANES * CHAINS * repeats;
}

// These two return the number of bytes moved. Several streams keep more of them in flight.
double read_memory(size_t repeats, const Vector *data, size_t bytes) {
    size_t length = bytes / VECTOR_BYTES / STREAMS;
    for (size_t r = 0; r < repeats; r++) {
        Vector sums[STREAMS] = {0};
        for (size_t i = 0; i < length; i++) {
#pragma unroll
            for (int s = 0; s < STREAMS; s++) sums[s] += data[s * length + i];
        }
        for (int s = 0; s < STREAMS; s++) sink = sums[s];
    }
    return (double)bytes * repeats;
}

double copy_memory(size_t repeats, Vector *data, size_t bytes) {
    size_t half = bytes / VECTOR_BYTES / 2;
    for (size_t r = 0; r < repeats; r++) {
        for (size_t i = 0; i < half; i++) data[half + i] = -data[i];
        sink = data[half];
    }
    return (double)bytes * repeats;
}
