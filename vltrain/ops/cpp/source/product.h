// The matrix product on scratch memory that the matmul and attention are made of.
#pragma once

#include "array.h"

// A tile of sums takes three quarters of the registers.
constexpr Int TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2, PANEL = TILE_VECTORS * LANES;

struct Strided {
  const float* data;
  Int row, column;
};

// How factors are held: as float32, or where the CPU multiplies those twice as fast, as pairs of bfloat16 that are
// neighbours in the sum. Sums are float32 either way.
struct Factors {
  bool paired = false;

  static Factors like(const Array& values) { return {HAS_PAIRS && values.bytes == 2}; }

  // The room that so many terms of a sum take, in floats.
  Int room(Int depth) const { return paired ? parts(depth, 2) : depth; }

  // Whether the rows of a left factor are whole, aligned pairs already.
  bool takes_as_it_is(const Array& a) const {
    return paired && a.stride[1] == 1 && a.size[1] % 2 == 0 && a.stride[0] % 2 == 0 && uintptr_t(a.data) % 4 == 0;
  }

  // Copy a matrix whose `summed` dimension the product sums over.
  void pack(const Array& from, int summed, float* to, Int to_stride) const;

  // The same for an earlier result in rows of `PANEL`. Pairs go to `spare`, which may be the result's own memory.
  const float* repacked(float* result, Int rows, Int columns, int summed, float* spare) const;

  // c = a b, or c += a b. The rows of b and c are contiguous, and padded to whole vectors. The rows of `next`, which
  // are as long as a's, are fetched meanwhile.
  void product(Int rows, Int columns, Int depth, Strided a, const float* b, Int b_stride, float* c, Int c_stride,
               bool adds, const Array& next = {}) const;
};
