// The matrix product on float32 scratch memory that the matmul and attention are made of.
#pragma once

#include "array.h"

// A tile of sums takes three quarters of the registers.
constexpr Int TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2, PANEL = TILE_VECTORS * LANES;

struct Strided {
  const float* data;
  Int row, column;
};

// c = a b, or c += a b. The rows of b and c are contiguous, and padded to whole vectors. The rows of `next`, which are
// as long as a's, are fetched meanwhile.
void product(Int rows, Int columns, Int depth, Strided a, const float* b, Int b_stride, float* c, Int c_stride,
             bool adds, const Array& next = {});
