#include "array.h"

namespace {

template <class Stored>
void widen_rows(const Stored* from, Int stride, Int rows, Int columns, float* to, Int to_stride) {
  for (Int row = 0; row < rows; row++, from += stride, to += to_stride) {
    Int at = 0;
    for (; at + LANES <= columns; at += LANES) store(to + at, load(from + at));
    if (at < columns) store(to + at, load(from + at, columns - at));
  }
}

// A square of `rows` by `columns`, transposed; the rest of it is zeros.
template <class Stored>
INLINE void load_transposed(Vector (&square)[LANES], const Stored* from, Int stride, Int rows, Int columns) {
  if (rows >= LANES && columns >= LANES) {
    UNROLL for (int row = 0; row < LANES; row++) square[row] = load(from + row * stride);
  } else {
    for (int row = 0; row < LANES; row++) square[row] = row < rows ? load(from + row * stride, columns) : Vector{};
  }
  transpose(square, EachLane{});
}

template <class Stored>
void widen_columns(const Stored* from, Int stride, Int rows, Int columns, float* to, Int to_stride) {
  for (Int column = 0; column < columns; column += LANES)
    for (Int row = 0; row < rows; row += LANES) {
      Vector square[LANES];
      load_transposed(square, from + column * stride + row, stride, columns - column, rows - row);
      UNROLL for (int i = 0; i < LANES; i++)
        if (row + i < rows) store(to + (row + i) * to_stride + column, square[i]);
    }
}

}  // namespace

void widen(Array from, float* to, Int to_stride) {
  auto copy = [&](auto* data) {
    if (from.stride[1] == 1) widen_rows(data, from.stride[0], from.size[0], from.size[1], to, to_stride);
    else widen_columns(data, from.stride[1], from.size[0], from.size[1], to, to_stride);
  };
  from.bytes == 2 ? copy(from.as<uint16_t>()) : copy(from.as<float>());
}

void narrow(const float* from, Int from_stride, bool from_is_transposed, Array to, Array bias, bool adds) {
  const Int rows = to.size[0], columns = to.size[1];
  auto finish = [&](Int row, Int column, Vector value) __attribute__((always_inline)) {
    Int at = row * to.stride[0] + column;
    if (bias) value += bias.get(column, columns - column);
    if (adds) value += to.get(at, columns - column);
    to.put(at, value, columns - column);
  };
  if (!from_is_transposed) {
    for (Int row = 0; row < rows; row++)
      for (Int column = 0; column < columns; column += LANES) finish(row, column, load(from + row * from_stride + column));
    return;
  }
  for (Int row = 0; row < rows; row += LANES)
    for (Int column = 0; column < columns; column += LANES) {
      Vector square[LANES];
      load_transposed(square, from + column * from_stride + row, from_stride, columns - column, LANES);
      for (int i = 0; i < least(LANES, rows - row); i++) finish(row + i, column, square[i]);
    }
}
