#include "dims.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_LINES = 1 << 20 };

static bool below(int64_t index, int64_t count) { return 0 <= index && index < count; }

static bool read_source(FILE *file, const dim_table *table, int inputs, dim_source *it) {
  int found = fscanf(file, "%d %d %d %d %d", &it->dim, &it->input, &it->axis, &it->scale, &it->rest);
  return found == 5 && below(it->dim, table->given) && below(it->input, inputs) &&
         below(it->scale, table->term_count) && below(it->rest, table->term_count);
}

static bool read_term(FILE *file, const dim_table *table, int number) {
  term *it = &table->terms[number];
  if (fscanf(file, " %c %" SCNd64 " %" SCNd64, &it->op, &it->a, &it->b) != 3) return false;
  if (it->op == 'd') return below(it->a, table->count);
  return it->op == 'n' || (below(it->a, number) && below(it->b, number));
}

bool dims_read(FILE *file, int inputs, dim_table *table) {
  if (fscanf(file, " dims %d %d %d %d", &table->count, &table->given, &table->term_count,
             &table->check_count) != 4 ||
      !below(table->count, MOST_LINES) || !below(table->given, table->count + 1) ||
      !below(table->term_count, MOST_LINES) || !below(table->check_count, MOST_LINES))
    return false;
  bool sound = (table->dims = calloc(table->count + 1, sizeof(dim))) &&
               (table->values = calloc(table->count + 1, sizeof(int64_t))) &&
               (table->sources = calloc(table->given + 1, sizeof(dim_source))) &&
               (table->terms = calloc(table->term_count + 1, sizeof(term))) &&
               (table->checks = calloc(table->check_count + 1, sizeof(size_check)));
  for (dim *it = table->dims; sound && it < table->dims + table->count; it++)
    sound = fscanf(file, "%255s %" SCNd64 " %" SCNd64, it->name, &it->min, &it->max) == 3;
  for (int i = 0; sound && i < table->given; i++)
    sound = read_source(file, table, inputs, &table->sources[i]);
  for (int i = 0; sound && i < table->term_count; i++) sound = read_term(file, table, i);
  for (size_check *it = table->checks; sound && it < table->checks + table->check_count; it++)
    sound = fscanf(file, "%" SCNu32 " %255[^\n]", &it->step, it->text) == 2;
  return sound;
}

static int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b && (a < 0) != (b < 0)); }

static int64_t value_of(const dim_table *table, int64_t number) {
  const term *it = &table->terms[number];
  if (it->op == 'n') return it->a;
  if (it->op == 'd') return table->values[it->a];
  int64_t a = value_of(table, it->a), b = value_of(table, it->b);
  switch (it->op) {
    case '+': return a + b;
    case '*': return a * b;
    case '<': return a < b ? a : b;
    case '>': return a > b ? a : b;
    default: return floor_divide(a, b ? b : 1);
  }
}

static bool uses(const dim_table *table, int64_t number, int first) {
  const term *it = &table->terms[number];
  if (it->op == 'n' || it->op == 'd') return it->op == 'd' && it->a >= first;
  return uses(table, it->a, first) || uses(table, it->b, first);
}

int64_t dims_solve(const dim_table *table, const dim_source *source, int64_t size) {
  int64_t scale = value_of(table, source->scale), rest = value_of(table, source->rest);
  return scale ? floor_divide(size - rest, scale) : table->dims[source->dim].min;
}

/* The term that an axis of a shape names, or -1 if it is a number. */
static int term_at(const dim_table *table, const char *axis) {
  return *axis == '$' && below(atoi(axis + 1), table->term_count) ? atoi(axis + 1) : -1;
}

bool dims_used(const dim_table *table, const npy_type *type, int first) {
  const char *axis;
  for (int i = 0; (axis = npy_axis(type, i)); i++)
    if (term_at(table, axis) >= 0 && uses(table, term_at(table, axis), first)) return true;
  return false;
}

npy_type dims_resolve(const dim_table *table, const npy_type *type) {
  if (!dims_used(table, type, 0)) return *type;
  npy_type result = *type;
  result.bytes = atoi(type->dtype + 2);
  char *end = result.shape + 1, *last = result.shape + sizeof result.shape - 24;
  const char *axis;
  for (int i = 0; (axis = npy_axis(type, i)) && end < last; i++) {
    int number = term_at(table, axis);
    int64_t size = number < 0 ? atoll(axis) : value_of(table, number);
    if (size < 0) size = 0; /* it breaks a condition, which the call will report */
    end += sprintf(end, "%" PRId64 ",", size);
    result.bytes *= size;
  }
  strcpy(end, ")");
  return result;
}

const char *dims_spell(const dim_table *table, const npy_type *type) {
  static char text[2048];
  char *end = text + sprintf(text, "("), *last = text + sizeof text - sizeof type->shape - 2;
  const char *axis;
  for (int i = 0; (axis = npy_axis(type, i)) && end < last; i++) {
    int number = term_at(table, axis);
    const term *it = number < 0 ? NULL : &table->terms[number];
    if (it)
      end += sprintf(end, "%s,", it->op == 'd' ? table->dims[it->a].name : "?");
    else
      end += sprintf(end, "%lld,", atoll(axis));
  }
  strcpy(end, ")");
  return text;
}
