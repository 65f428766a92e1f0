#include "npy.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
enum { MAGIC_BYTES = 6, PREFIX_BYTES = 10, HEADER_LIMIT = 4096, DATA_ALIGNMENT = 64 };

/* Reads the header, a Python dict, without its spaces and with a comma after the last size. */
static bool read_header(FILE *file, char header[static 2 * HEADER_LIMIT]) {
  unsigned char start[MAGIC_BYTES + 2];
  if (!fread(start, sizeof start, 1, file) || memcmp(start, MAGIC, MAGIC_BYTES)) return false;
  uint32_t length = 0; /* little-endian, as all our targets are */
  if (!fread(&length, start[MAGIC_BYTES] == 1 ? 2 : 4, 1, file) || length >= HEADER_LIMIT)
    return false;
  int previous = 0;
  while (length--) {
    int next = fgetc(file);
    if (next == EOF) return false;
    if (isspace(next)) continue;
    if (next == ')' && isdigit(previous)) *header++ = ',';
    *header++ = (char)(previous = next);
  }
  *header = '\0';
  return true;
}

static const char *read_type(FILE *file, npy_type *found) {
  char header[2 * HEADER_LIMIT];
  if (!read_header(file, header)) return "it is not a .npy file";
  const char *dtype = strstr(header, "'descr':"), *shape = strstr(header, "'shape':");
  if (!dtype || sscanf(dtype, "'descr':'%7[^']", found->dtype) != 1 || !shape ||
      sscanf(shape, "'shape':%766[(0-9,]", found->shape) != 1)
    return "it does not hold a plain array";
  strcat(found->shape, ")");
  if (!strstr(header, "'fortran_order':False"))
    return "it is in Fortran order (save np.ascontiguousarray(x))";
  return NULL;
}

static const char *read_array(FILE *file, const npy_type *type, void *data) {
  static char problem[1024];
  npy_type found;
  const char *unreadable = read_type(file, &found);
  if (unreadable) return unreadable;
  /* The first character is the byte order, which NumPy leaves open for some types. */
  if (found.dtype[0] == '>' || strcmp(found.dtype + 1, type->dtype + 1) ||
      strcmp(found.shape, type->shape)) {
    snprintf(problem, sizeof problem, "it holds %s %s", found.dtype, found.shape);
    return problem;
  }
  return fread(data, 1, type->bytes, file) == type->bytes ? NULL : "it is cut short";
}

const char *npy_axis(const npy_type *type, int axis) {
  const char *start = type->shape + 1, *comma;
  for (; (comma = strchr(start, ',')); start = comma + 1)
    if (!axis--) return start;
  return NULL;
}

const char *npy_peek(const char *path, npy_type *found) {
  FILE *file = fopen(path, "rb");
  if (!file) return strerror(errno);
  const char *problem = read_type(file, found);
  fclose(file);
  return problem;
}

const char *npy_read(const char *path, const npy_type *type, void *data) {
  FILE *file = fopen(path, "rb");
  if (!file) return strerror(errno);
  const char *problem = read_array(file, type, data);
  fclose(file);
  return problem;
}

bool npy_write(const char *path, const npy_type *type, const void *data) {
  char header[HEADER_LIMIT];
  int used = snprintf(header, sizeof header, "{'descr': '%s', 'fortran_order': False, 'shape': %s}",
                      type->dtype, type->shape);
  int length = (PREFIX_BYTES + used + DATA_ALIGNMENT) / DATA_ALIGNMENT * DATA_ALIGNMENT;
  length -= PREFIX_BYTES;
  FILE *file = fopen(path, "wb");
  if (!file) return false;
  fprintf(file, "%s%c%c%c%c%-*s\n", MAGIC, 1, 0, length & 0xff, length >> 8, length - 1, header);
  bool written = fwrite(data, 1, type->bytes, file) == type->bytes;
  return fclose(file) == 0 && written;
}
