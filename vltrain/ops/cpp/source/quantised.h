// A weight in the form of ops/quantised.py.
#pragma once

#include "array.h"

enum Kind { INT4, TABLE, INT8, FP8 };
constexpr Int RUN = 32, STREAMS = 3;
template <Kind K>
constexpr Int RUN_BYTES = K == INT4 || K == TABLE ? RUN / 2 : RUN;

using Integers = int32_t __attribute__((vector_size(4 * LANES)));

INLINE Integers load_signed(const void* from) {
#if defined(__AVX512F__) && LANES == 16
  return Integers(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
#elif defined(__AVX2__) && LANES == 8
  return Integers(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#else
  int8_t bytes __attribute__((vector_size(LANES)));
  memcpy(&bytes, from, LANES);
  return __builtin_convertvector(bytes, Integers);
#endif
}

INLINE Vector as_floats(Integers values) { return __builtin_convertvector(values, Vector); }

struct Quantised {
  Array qweight, scales, zeros, table, maps, row_maps;
  Int kind, group, columns;

  Int rows() const { return qweight.size[1]; }
  Int room_for_groups() const { return round_up(scales.size[2], LANES); }
  const char* line(Int expert, Int row) const { return qweight[expert][row].data; }

  INLINE float scale_of_row(Int expert, Int row) const {
    const Array own = scales[expert][row];
    uint32_t bits = own.bytes == 2 ? uint32_t(*own.as<uint16_t>()) << 16 : *own.as<uint32_t>();
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    return scale;
  }

  // A row's scales, and its zeros if there are any, as floats.
  INLINE void groups_of(Int expert, Int row, float* to_scales, float* to_zeros) const {
    const Array own = scales[expert][row];
    for (Int at = 0; at < own.size[0]; at += LANES) store(to_scales + at, own.get(at));
    if (!zeros) return;
    const int8_t* from = zeros[expert][row].as<int8_t>();
    Int at = 0;
    for (; at + LANES <= own.size[0]; at += LANES) store(to_zeros + at, as_floats(load_signed(from + at)));
    for (; at < own.size[0]; at++) to_zeros[at] = from[at];
  }
};

#if defined(__AVX2__) && LANES == 8
#define HAS_WHOLE_DOTS 1
// out = x weightᵀ + bias for some rows of the weight, in 16-bit integers, which AVX2 multiplies twice as fast as floats and
// which need no conversion. x is rounded to 2⁻¹⁶ of its row's largest value: far below the rounding of a bfloat16 result.
// It takes 4-bit weights without maps, and 8-bit integers with one scale to a row.
void whole_dots(const Quantised& weight, Int expert, Int first, const Array& x, const Array& bias, const Array& out);
#else
#define HAS_WHOLE_DOTS 0
#endif
