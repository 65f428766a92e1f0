/* NumPy's .npy files, for the runner. */
#ifndef FUSERY_NPY_H
#define FUSERY_NPY_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
  char dtype[8];   /* as NumPy spells it: <f4 */
  char shape[768]; /* with a comma after each size: (2,3,) */
  uint64_t bytes;
} npy_type;

/* Where an axis's size is spelled in the shape, or NULL if there is no such axis. */
const char *npy_axis(const npy_type *type, int axis);

/* Finds a file's dtype and shape. Returns NULL, or else what is wrong. */
const char *npy_peek(const char *path, npy_type *found);

/* Reads an array of exactly that type. Returns NULL, or else what is wrong. */
const char *npy_read(const char *path, const npy_type *type, void *data);

bool npy_write(const char *path, const npy_type *type, const void *data);

#endif
