#include "array.h"

namespace {

// A square of `lines`, transposed; the rest of it is zeros.
template <class Load>
INLINE void load_transposed(Vector (&square)[LANES], Int lines, Load load_line) {
  if (lines >= LANES) {
    UNROLL for (int line = 0; line < LANES; line++) square[line] = load_line(line);
  } else {
    for (int line = 0; line < LANES; line++) square[line] = line < lines ? load_line(line) : Vector{};
  }
  transpose(square, EachLane{});
}

// `load_at` gives a line's vector at an offset, padded with zeros.
template <class Load>
INLINE void copy_lines(Int lines, Int length, bool transposes, float* to, Int to_stride, Load load_at) {
  if (!transposes) {
    for (Int line = 0; line < lines; line++)
      for (Int at = 0; at < length; at += LANES) store(to + line * to_stride + at, load_at(line, at));
    return;
  }
  for (Int first = 0; first < lines; first += LANES)
    for (Int at = 0; at < length; at += LANES) {
      Vector square[LANES];
      load_transposed(square, lines - first, [&](Int line) ALWAYS { return load_at(first + line, at); });
      UNROLL for (int i = 0; i < LANES; i++)
        if (at + i < length) store(to + (at + i) * to_stride + first, square[i]);
    }
}

// Calls `each` with a matrix's typed data, the number, length and stride of its contiguous lines, and their direction.
template <class Each>
INLINE void with_lines(const Array& from, Each each) {
  const int along = from.stride[1] == 1;
  const Int lines = from.size[!along], length = from.size[along], stride = from.stride[!along];
  from.bytes == 2 ? each(from.as<uint16_t>(), lines, length, stride, along) : each(from.as<float>(), lines, length, stride, along);
}

#if HAS_PAIRS
INLINE Vector load_pairs(const uint16_t* from, Int count) {
  return Vector(count >= 2 * LANES ? _mm512_loadu_si512(from) : _mm512_maskz_loadu_epi16((1u << count) - 1, from));
}

INLINE Vector load_pairs(const float* from, Int count) {
  return Vector(_mm512_cvtne2ps_pbh(count > LANES ? load(from + LANES, count - LANES) : Vector{}, load(from, count)));
}

template <uint32_t... Lane>
INLINE Vector interleaved(Vector first, Vector second, std::integer_sequence<uint32_t, Lane...>) {
  return Vector(_mm512_permutexvar_epi16(__m512i(Words{Lane | (LANES + Lane) << 16 ...}), __m512i(_mm512_cvtne2ps_pbh(second, first))));
}
#endif

}  // namespace

void widen(Array from, float* to, Int to_stride) {
  with_lines(from, [=](auto* data, Int lines, Int length, Int stride, int along) {
    copy_lines(lines, length, !along, to, to_stride, [=](Int line, Int at) ALWAYS { return load(data + line * stride + at, length - at); });
  });
}

#if HAS_PAIRS
void pair_up(Array from, int dimension, float* to, Int to_stride) {
  with_lines(from, [=](auto* data, Int lines, Int length, Int stride, int along) {
    if (dimension == along)
      return copy_lines(lines, parts(length, 2), !along, to, to_stride, [=](Int line, Int at) ALWAYS {
        return load_pairs(data + line * stride + 2 * at, length - 2 * at);
      });
    copy_lines(parts(lines, 2), length, !along, to, to_stride, [=](Int pair, Int at) ALWAYS {
      const auto* first = data + 2 * pair * stride + at;
      return interleaved(load(first, length - at), 2 * pair + 1 < lines ? load(first + stride, length - at) : Vector{}, EachLane{});
    });
  });
}
#endif

void narrow(const float* from, Int from_stride, bool from_is_transposed, Array to, Array bias, bool adds) {
  const Int rows = to.size[0], columns = to.size[1];
  auto finish = [&](Int row, Int column, Vector value) ALWAYS {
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
      load_transposed(square, columns - column, [&](Int line) ALWAYS { return load(from + (column + line) * from_stride + row); });
      for (int i = 0; i < least(LANES, rows - row); i++) finish(row + i, column, square[i]);
    }
}
