// Helpers that read the same in CUDA and OpenCL. This follows either prelude.
HELPER float from_bf16(ushort bits) { return as_float((uint)bits << 16); }

// The low bits of a power depend on the low bits of its base alone, so this serves every width.
HELPER ulong integer_power(ulong base, ulong exponent) {
  ulong result = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}
