// Vectors of float32 as wide as this CPU's registers, in the compiler's own vector notation.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

// Instructions that multiply bfloat16, two values to a lane.
#if defined(__AVX512BF16__) && LANES == 16
#define HAS_PAIRS 1
#else
#define HAS_PAIRS 0
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#define UNROLL _Pragma("GCC unroll 16")

using Int = int64_t;
using Vector = float __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));  // bfloat16

INLINE Int least(Int a, Int b) { return a < b ? a : b; }
INLINE Int most(Int a, Int b) { return a > b ? a : b; }
INLINE Int parts(Int size, Int part) { return (size + part - 1) / part; }
INLINE Int round_up(Int size, Int part) { return parts(size, part) * part; }

INLINE Vector all(float value) { return value - Vector{}; }
INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

INLINE Vector widened(Halves halves) {
  // GCC takes four instructions over the portable form.
#if defined(__AVX512F__) && LANES == 16
  return Vector(Words(_mm512_cvtepu16_epi32(__m256i(halves))) << 16);
#elif defined(__AVX2__) && LANES == 8
  return Vector(Words(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#else
  return Vector(__builtin_convertvector(halves, Words) << 16);
#endif
}

// To the nearest bfloat16, and at a tie to the even one.
INLINE Vector rounded(Vector value) {
  Words bits = Words(value);
  return value == value ? Vector((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : all(NAN);
}

INLINE Vector load(const float* from) {
  Vector value;
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vector load(const uint16_t* from) {
  Halves halves;
  memcpy(&halves, from, sizeof halves);
  return widened(halves);
}

INLINE void store(float* to, Vector value) { memcpy(to, &value, sizeof value); }

INLINE void store(uint16_t* to, Vector value) {
  [[maybe_unused]] Words bits = Words(rounded(value)) >> 16;
#if HAS_PAIRS
  __m256bh halves = _mm512_cvtneps_pbh(value);
#elif defined(__AVX2__) && LANES == 8
  __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)), _mm256_extracti128_si256(__m256i(bits), 1));
#else
  Halves halves = __builtin_convertvector(bits, Halves);
#endif
  memcpy(to, &halves, sizeof halves);
}

// Of the first `count` lanes, which may be more than there are. The others load as 0.
template <class Stored>
INLINE Vector load(const Stored* from, Int count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
#if defined(__AVX512BW__) && defined(__AVX512VL__) && LANES == 16
  if constexpr (sizeof(Stored) == 2) return widened(Halves(_mm256_maskz_loadu_epi16((1u << count) - 1, from)));
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
  Stored padded[LANES] = {};
  memcpy(padded, from, count * sizeof(Stored));
  return load(padded);
#endif
}

template <class Stored>
INLINE void store(Stored* to, Vector value, Int count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, value);
  Stored padded[LANES];
  store(padded, value);
  memcpy(to, padded, count * sizeof(Stored));
}

using EachLane = std::make_integer_sequence<uint32_t, LANES>;

template <uint32_t... Lane>
INLINE Vector shuffled(Vector a, Vector b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Words{Lane...});
#endif
}

template <uint32_t... Lane>
INLINE Vector lane_numbers(std::integer_sequence<uint32_t, Lane...>) {
  return Vector{float(Lane)...};
}

template <uint32_t Run = LANES / 2, uint32_t... Lane>
INLINE float sum(Vector value, std::integer_sequence<uint32_t, Lane...> lanes) {
  if constexpr (Run == 0) return value[0];
  else return sum<Run / 2>(value + shuffled<(Lane ^ Run)...>(value, value), lanes);
}

INLINE float sum(Vector value) { return sum(value, EachLane{}); }

INLINE float largest(Vector value) {
  float high = value[0];
  UNROLL for (int lane = 1; lane < LANES; lane++) high = std::max(high, float(value[lane]));
  return high;
}

// Each round swaps the off-diagonal blocks of side `Run`.
template <uint32_t Run = LANES / 2, uint32_t... Lane>
INLINE void transpose(Vector (&rows)[LANES], std::integer_sequence<uint32_t, Lane...> lanes) {
  UNROLL for (uint32_t row = 0; row < LANES; row++) {
    if (row & Run) continue;
    Vector a = rows[row], b = rows[row | Run];
    rows[row] = shuffled<(Lane & Run ? LANES + Lane - Run : Lane)...>(a, b);
    rows[row | Run] = shuffled<(Lane & Run ? LANES + Lane : Lane + Run)...>(a, b);
  }
  if constexpr (Run > 1) transpose<Run / 2>(rows, lanes);
}

#if HAS_PAIRS
// 2^x to within 1e-4, which is enough for what is then rounded to bfloat16.
INLINE Vector rough_power_of_two(Vector x) {
  x = _mm512_max_ps(all(-200.f), x);  // keeps a NaN
  Vector r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
  return _mm512_scalef_ps(1.f + r * (0.69511664f + r * (0.22764560f + r * 0.07706704f)), x);
}
#endif

// 2^n e^r, with r so small that six terms of its series reach float32's precision. A NaN stays one.
INLINE Vector exponential(Vector x) {
  const float rounder = 1.5f * (1 << 23) + 127;  // adding it leaves n's biased exponent in the lowest bits
  x = x > 88.f ? all(88.f) : x;
  Vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
  Vector series = 1.f + r * (1.f + r * (.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return x < -80.f ? Vector{} : series * Vector(Words(shifted) << 23);
}
