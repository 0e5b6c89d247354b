#include "product.h"

namespace {

template <bool Paired>
INLINE Vector multiply_add(float factor, Vector line, Vector sum) {
#if HAS_PAIRS
  if constexpr (Paired) return _mm512_dpbf16_ps(sum, __m512bh(_mm512_set1_ps(factor)), __m512bh(line));
#endif
  return sum + factor * line;
}

template <bool Paired, int Rows, int Vectors>
void tile(Int depth, const Strided& a, const float* b, Int b_stride, float* c, Int c_stride, bool adds, const Array& next) {
  // A narrow tile has too few sums to hide an instruction's latency, so it takes turns between two sets of them.
  constexpr int SETS = Vectors == 1 ? 2 : 1;
  Vector sums[SETS][Rows][Vectors] = {};
  const float* column = a.data;
  const Int down = a.row, across = a.column;
  auto step = [&](int set) ALWAYS {
    Vector line[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) line[v] = load(b + v * LANES);
    UNROLL for (int row = 0; row < Rows; row++) {
      const float factor = column[row * down];
      UNROLL for (int v = 0; v < Vectors; v++) sums[set][row][v] = multiply_add<Paired>(factor, line[v], sums[set][row][v]);
    }
    column += across, b += b_stride;
  };
  UNROLL for (int row = 0; row < Rows; row++) __builtin_prefetch(c + row * c_stride, 1);
  for (Int done = 0; done < depth; done += 32) {
    for (Int row = 0; row < next.size[0]; row++) {
      const char* line = next.data + (row * next.stride[0] + (done << Paired)) * next.bytes;
      __builtin_prefetch(line, 0, 2);
      __builtin_prefetch(line + (16 << Paired) * next.bytes, 0, 2);
    }
    Int left = least(32, depth - done);
    for (; left > 1; left -= 2) step(0), step(SETS - 1);
    if (left) step(0);
  }
  UNROLL for (int row = 0; row < Rows; row++) UNROLL for (int v = 0; v < Vectors; v++) {
    float* to = c + row * c_stride + v * LANES;
    const Vector total = SETS == 1 ? sums[0][row][v] : sums[0][row][v] + sums[SETS - 1][row][v];
    store(to, adds ? total + load(to) : total);
  }
}

template <bool Paired, int... Shape>
auto tile_of(Int rows, Int vectors, std::integer_sequence<int, Shape...>) {
  static constexpr decltype(&tile<Paired, 1, 1>) tiles[] = {tile<Paired, Shape / TILE_VECTORS + 1, Shape % TILE_VECTORS + 1>...};
  return tiles[(rows - 1) * TILE_VECTORS + vectors - 1];
}

}  // namespace

void Factors::pack(const Array& from, int summed, float* to, Int to_stride) const {
#if HAS_PAIRS
  if (paired) return pair_up(from, summed, to, to_stride);
#endif
  widen(from, to, to_stride);
}

const float* Factors::repacked(float* result, Int rows, Int columns, int summed, float* spare) const {
  if (!paired) return result;
  pack({reinterpret_cast<char*>(result), sizeof(float), {rows, columns, 1}, {PANEL, 1, 1}}, summed, spare, PANEL);
  return spare;
}

void Factors::product(Int rows, Int columns, Int depth, Strided a, const float* b, Int b_stride, float* c, Int c_stride,
                      bool adds, const Array& next) const {
  constexpr auto shapes = std::make_integer_sequence<int, TILE_ROWS * TILE_VECTORS>{};
  for (Int row = 0; row < rows; row += TILE_ROWS, a.data += TILE_ROWS * a.row)
    for (Int column = 0; column < columns; column += PANEL) {
      const Int high = least(TILE_ROWS, rows - row), wide = parts(least(PANEL, columns - column), LANES);
      auto run = paired ? tile_of<HAS_PAIRS>(high, wide, shapes) : tile_of<false>(high, wide, shapes);
      run(room(depth), a, b + column, b_stride, c + row * c_stride + column, c_stride, adds, next);
    }
}
