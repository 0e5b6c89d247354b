// The matmul, for other kernels to do a task's share of their work with.
#pragma once

#include "array.h"

constexpr Int FEW_ROWS = 4;  // up to here, reading the weight is all that counts

// Up to here, packing costs more than taking the few rows' way several times over a slab that stays in the cache.
inline Int several_rows(const Array& x) { return HAS_PAIRS && x.bytes == 2 ? FEW_ROWS : LANES == 16 ? 8 : 24; }
constexpr Int SLAB_ROWS = 96;

// out = x weightᵀ + bias, on this thread. It takes back the scratch memory.
void multiply_alone(const Array& x, const Array& weight, const Array& bias, const Array& out);

// Calls `each` with an expert, its first row and its number of rows.
template <class Each>
void for_groups(const Array& ends, Each each) {
  for (Int expert = 0, start = 0; expert < ends.size[0]; start = ends.as<int32_t>()[expert++])
    each(expert, start, ends.as<int32_t>()[expert] - start);
}
