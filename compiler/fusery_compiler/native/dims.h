/* Open sizes, for the runner: what model.txt says of them, and their values in a call. */
#ifndef FUSERY_DIMS_H
#define FUSERY_DIMS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "npy.h"

typedef struct {
  char name[256];
  int64_t min, max;
} dim;

/* An axis of an input whose size is `scale * dim + rest`. Those two are terms. */
typedef struct {
  int dim, input, axis, scale, rest;
} dim_source;

/* The number a (n), the dim a (d), or an operator (+ * / < >) on the earlier terms a and b. */
typedef struct {
  char op;
  int64_t a, b;
} term;

/* What a step of the program requires, in words. */
typedef struct {
  uint32_t step;
  char text[256];
} size_check;

typedef struct {
  int count, given, term_count, check_count; /* the dims after the `given` depend on data */
  dim *dims;
  dim_source *sources; /* of each given dim, in the order in which they can be found */
  term *terms;
  size_check *checks;
  int64_t *values;
} dim_table;

/* Returns false if the lines are damaged. */
bool dims_read(FILE *file, int inputs, dim_table *table);

/* The value that gives the source's axis this size, once the earlier sources have theirs. */
int64_t dims_solve(const dim_table *table, const dim_source *source, int64_t size);

/* Whether a type's shape has a term that uses a dim from `first` on. */
bool dims_used(const dim_table *table, const npy_type *type, int first);

/* The type with numbers for the terms in its shape, such as the $5 of ($5,3,). */
npy_type dims_resolve(const dim_table *table, const npy_type *type);

/* The shape with a dim's name, or a question mark, for each term. It lasts until the next call. */
const char *dims_spell(const dim_table *table, const npy_type *type);

#endif
