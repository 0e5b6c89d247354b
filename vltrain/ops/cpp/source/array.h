// A tensor as Python hands it over, and copies between it and float32 scratch memory.
#pragma once

#include "vector.h"

struct Array {
  char* data;  // null for None
  Int bytes;   // of an element. Values are bfloat16 if this is 2, and float32 if it is 4
  Int size[3], stride[3];

  explicit operator bool() const { return data; }
  template <class Element>
  Element* as() const { return reinterpret_cast<Element*>(data); }

  // These index, slice and transpose as torch does.
  INLINE Array operator[](Int index) const {
    return {data + index * stride[0] * bytes, bytes, {size[1], size[2], 1}, {stride[1], stride[2], 1}};
  }
  INLINE Array slice(int dimension, Int start, Int count) const {
    Array part = *this;
    part.data += start * stride[dimension] * bytes;
    part.size[dimension] = least(count, size[dimension] - start);
    return part;
  }
  INLINE Array transposed() const { return {data, bytes, {size[1], size[0], size[2]}, {stride[1], stride[0], stride[2]}}; }

  // For a block of a matrix, whose rows are too short for the hardware's prefetcher. It may lie past the end.
  INLINE void prefetch() const {
    for (Int row = 0; row < size[0]; row++)
      for (Int at = 0; at < size[1] * bytes; at += 64) __builtin_prefetch(data + row * stride[0] * bytes + at, 0, 2);
  }

  // By offset in elements.
  INLINE Vector get(Int at, Int count) const {
    return bytes == 2 ? load(as<uint16_t>() + at, count) : load(as<float>() + at, count);
  }
  INLINE void put(Int at, Vector value, Int count) const {
    bytes == 2 ? store(as<uint16_t>() + at, value, count) : store(as<float>() + at, value, count);
  }

  // Of a contiguous line, from element `at` on.
  INLINE Vector get(Int at) const { return get(at, size[0] - at); }
  INLINE void put(Int at, Vector value) const { put(at, value, size[0] - at); }
};

// Copy a matrix that is contiguous in either direction to rows `to_stride` apart, padded with zeros to whole vectors.
void widen(Array from, float* to, Int to_stride);

#if HAS_PAIRS
// The same, to bfloat16, with each two neighbours along `dimension` in the place of one float. An odd one pairs with 0.
void pair_up(Array from, int dimension, float* to, Int to_stride);
#endif

// Copy into a matrix with contiguous rows, adding `bias`, and what it holds if `adds`.
void narrow(const float* from, Int from_stride, bool from_is_transposed, Array to, Array bias = {}, bool adds = false);
