#include "product.h"

namespace {

template <int Rows, int Vectors>
void tile(Int depth, const Strided& a, const float* b, Int b_stride, float* c, Int c_stride, bool adds, const Array& next) {
  Vector sums[Rows][Vectors] = {};
  const float* column = a.data;
  const Int down = a.row, across = a.column;
  UNROLL for (int row = 0; row < Rows; row++) __builtin_prefetch(c + row * c_stride, 1);
  for (Int done = 0; done < depth; done += 32) {
    for (Int row = 0; row < next.size[0]; row++) {
      const char* line = next.data + (row * next.stride[0] + done) * next.bytes;
      __builtin_prefetch(line, 0, 2);
      __builtin_prefetch(line + 16 * next.bytes, 0, 2);
    }
    _Pragma("GCC unroll 2") for (Int left = least(32, depth - done); left; left--, column += across, b += b_stride) {
      Vector line[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) line[v] = load(b + v * LANES);
      UNROLL for (int row = 0; row < Rows; row++) {
        Vector factor = all(column[row * down]);
        UNROLL for (int v = 0; v < Vectors; v++) sums[row][v] += factor * line[v];
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) UNROLL for (int v = 0; v < Vectors; v++) {
    float* to = c + row * c_stride + v * LANES;
    store(to, adds ? sums[row][v] + load(to) : sums[row][v]);
  }
}

template <int... Shape>
auto tile_of(Int rows, Int vectors, std::integer_sequence<int, Shape...>) {
  static constexpr decltype(&tile<1, 1>) tiles[] = {tile<Shape / TILE_VECTORS + 1, Shape % TILE_VECTORS + 1>...};
  return tiles[(rows - 1) * TILE_VECTORS + vectors - 1];
}

}  // namespace

void product(Int rows, Int columns, Int depth, Strided a, const float* b, Int b_stride, float* c, Int c_stride,
             bool adds, const Array& next) {
  constexpr auto shapes = std::make_integer_sequence<int, TILE_ROWS * TILE_VECTORS>{};
  for (Int row = 0; row < rows; row += TILE_ROWS, a.data += TILE_ROWS * a.row)
    for (Int column = 0; column < columns; column += PANEL) {
      auto run = tile_of(least(TILE_ROWS, rows - row), parts(least(PANEL, columns - column), LANES), shapes);
      run(depth, a, b + column, b_stride, c + row * c_stride + column, c_stride, adds, next);
    }
}
