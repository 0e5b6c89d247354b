// Products with quantised weights, which are dequantised in registers, or a slab at a time in the cache.
#include <vector>

#include "quantised.h"
#include "matmul.h"
#include "team.h"

namespace {

// The value of each lane's quantised weight, which is in its lowest bits.
template <Kind K>
INLINE Vector dequantised(Integers quants, const float* table) {
  if constexpr (K == INT8) return as_floats(quants);
  if constexpr (K == INT4) return as_floats((quants & 15) - 8);
  if constexpr (K == FP8) {
    const Integers size = quants & 127;
    const Vector value = size < 8 ? as_floats(size) * (1.f / 512) : Vector((size << 20) + (120 << 23));
    return Vector(Integers(value) | (quants & INT32_MIN));
  }
#if defined(__AVX2__) && LANES == 8
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), __m256i(quants)),
                          _mm256_permutevar8x32_ps(load(table + 8), __m256i(quants)), __m256(Words(quants) << 28));
#else
  Vector values;
  UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = table[quants[lane] & 15];
  return values;
#endif
}

// Calls `each` with every vector of a run and its place, once `adjust` has applied a group's zero and scale.
template <Kind K, class Adjust, class Each>
INLINE void for_run(const char* quants, const float* table, Adjust adjust, Each each) {
#if defined(__AVX512F__) && LANES == 16
  if constexpr (RUN_BYTES<K> < RUN) {  // all 16 values fit a register
    const Vector values = adjust(K == TABLE ? load(table) : lane_numbers(EachLane{}) - 8.f);
    const Integers pairs = load_signed(quants);
    each(0, Vector(_mm512_permutexvar_ps(__m512i(pairs), values)));
    each(RUN / 2, Vector(_mm512_permutexvar_ps(__m512i(pairs >> 4), values)));
    return;
  }
#endif
#if defined(__AVX2__) && defined(__F16C__) && LANES == 8
  if constexpr (K == FP8) {  // by way of float16, whose exponent's bias is larger by 8
    UNROLL for (Int at = 0; at < RUN; at += LANES) {
      const __m128i quants16 = _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(quants + at)));
      each(at, adjust(Vector(_mm256_cvtph_ps(_mm_slli_epi16(quants16, 7) & _mm_set1_epi16(~0x4000))) * 256.f));
    }
    return;
  }
#endif
  UNROLL for (Int at = 0; at < RUN_BYTES<K>; at += LANES) {
    const Integers bytes = load_signed(quants + at);
    each(at, adjust(dequantised<K>(bytes, table)));
    if constexpr (RUN_BYTES<K> < RUN) each(at + RUN / 2, adjust(dequantised<K>(bytes >> 4, table)));
  }
}

struct Dequantiser : Quantised {
  template <Kind K>
  void expand(Int expert, Int first, const Array& out) const {
    auto [scale, zero] = scratch(room_for_groups(), room_for_groups());
    std::fill_n(zero, room_for_groups(), 0.f);
    for (Int row = 0; row < out.size[0]; row++) {
      groups_of(expert, first + row, scale, zero);
      const Array to = out[row];
      const char* run = line(expert, first + row);
      const int32_t* map = maps ? maps[row_maps[expert].as<int32_t>()[first + row]].as<int32_t>() : nullptr;
      for (Int column = 0, index = 0, next = group; column < columns; column += RUN, run += RUN_BYTES<K>) {
        auto put = [&](Int at, Vector values) ALWAYS {
          if (column + at < columns) to.put(column + at, values);
        };
        if (map) {
          for_run<K>(run, table.as<float>(), [](Vector values) ALWAYS { return values; }, [&](Int at, Vector values) ALWAYS {
            put(at, (values - gathered(zero, map + column + at)) * gathered(scale, map + column + at));
          });
          continue;
        }
        if (column == next) index++, next += group;
        const float own_zero = zero[index], own_scale = scale[index];
        for_run<K>(run, table.as<float>(), [=](Vector values) ALWAYS { return (values - own_zero) * own_scale; }, put);
      }
    }
  }

  static INLINE Vector gathered(const float* from, const int32_t* places) {
    Vector values;
    UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = from[places[lane]];
    return values;
  }

  // Dot products of `Rows` rows of x with `count` of the weight's. `Plain` rows have one scale and no zero.
  template <Kind K, int Rows, bool Plain>
  void dots(Int expert, Int first, Int count, const float* x, float* sums, Int sums_stride, float* groups) const {
    const Int padded = round_up(columns, RUN), room = room_for_groups(), apart = parts(count, STREAMS);
    const float* values = table.as<float>();
    std::fill_n(groups, 2 * STREAMS * room, 0.f);
    for (Int step = 0; step < apart; step++) {
      const char* runs[STREAMS];
      UNROLL for (int n = 0; n < STREAMS; n++) {
        const Int row = first + least(step + n * apart, count - 1);
        runs[n] = line(expert, row);
        groups_of(expert, row, groups + 2 * n * room, groups + (2 * n + 1) * room);
      }
      Vector partial[STREAMS][Rows] = {};
      for (Int column = 0, index = 0, next = group; column < padded; column += RUN) {
        if (!Plain && column == next) index++, next += group;
        UNROLL for (int n = 0; n < STREAMS; n++) {
          const char* run = runs[n] + column / RUN * RUN_BYTES<K>;
          __builtin_prefetch(run + 1024);
          const float* own = groups + 2 * n * room + index;
          for_run<K>(run, values, [=](Vector raw) ALWAYS { return Plain ? raw : (raw - own[room]) * own[0]; },
                     [&](Int at, Vector weights) ALWAYS {
                       UNROLL for (int row = 0; row < Rows; row++) partial[n][row] += weights * load(x + row * padded + column + at);
                     });
        }
      }
      UNROLL for (int n = 0; n < STREAMS; n++) UNROLL for (int row = 0; row < Rows; row++)
        sums[row * sums_stride + least(step + n * apart, count - 1)] = sum(partial[n][row]) * (Plain ? groups[2 * n * room] : 1.f);
    }
  }

  template <Kind K, bool Plain>
  static constexpr decltype(&Dequantiser::dots<K, 1, Plain>) DOTS[FEW_ROWS] = {
      &Dequantiser::dots<K, 1, Plain>, &Dequantiser::dots<K, 2, Plain>, &Dequantiser::dots<K, 3, Plain>, &Dequantiser::dots<K, 4, Plain>};

  template <Kind K>
  void multiply(Team& team, Int tasks, Int expert, const Array& x, const Array& bias, const Array& out) const {
    const Int inputs = x.size[0], padded = round_up(columns, RUN);
    if (!inputs) return;
    const bool is_plain = RUN_BYTES<K> == RUN && scales.size[2] == 1 && !zeros;
    const bool is_whole = HAS_WHOLE_DOTS && x.bytes == 2 && (RUN_BYTES<K> < RUN || (K == INT8 && is_plain));
    const bool is_few = inputs <= (is_whole ? 32 : FEW_ROWS) && !maps;
    const Int height = is_few ? round_up(parts(rows(), tasks * parts(rows(), 1024 * tasks)), LANES) : SLAB_ROWS;
    team.share(parts(rows(), height), [&](Int task) {
      const Int first = task * height;
      const Array to = out.slice(1, first, height), own_bias = bias ? bias.slice(0, first, height) : bias;
#if HAS_WHOLE_DOTS
      if (is_few && is_whole) return whole_dots(*this, expert, first, x, own_bias, to);
#endif
      if (is_few) {
        auto [wide, sums, groups] = scratch(inputs * padded, inputs * height, 2 * STREAMS * room_for_groups());
        for (Int row = 1; row <= inputs; row++) std::fill_n(wide + row * padded - RUN, RUN, 0.f);
        widen(x, wide, padded);
        (this->*(is_plain ? DOTS<K, RUN_BYTES<K> == RUN> : DOTS<K, false>)[inputs - 1])(expert, first, to.size[1], wide, sums, height, groups);
        return narrow(sums, height, false, to, own_bias);
      }
      thread_local std::vector<char> memory;
      memory.resize(most(memory.size(), height * padded * x.bytes));
      const Array slab = {memory.data(), x.bytes, {to.size[1], columns, 1}, {padded, 1, 1}};
      expand<K>(expert, first, slab);
      multiply_alone(x, slab, own_bias, to);
    });
  }

  template <class Each>
  void with_kind(Each each) const {
    if (kind == INT4) each(std::integral_constant<Kind, INT4>{});
    if (kind == TABLE) each(std::integral_constant<Kind, TABLE>{});
    if (kind == INT8) each(std::integral_constant<Kind, INT8>{});
    if (kind == FP8) each(std::integral_constant<Kind, FP8>{});
  }
};

}  // namespace

KERNEL(dequantise, Quantised quantised; Array out) {
  const Dequantiser weight = {quantised};
  const Int slabs = parts(weight.rows(), SLAB_ROWS);
  weight.with_kind([&](auto kind) {
    team.share(out.size[0] * slabs, [&](Int task) {
      const Int expert = task / slabs, first = task % slabs * SLAB_ROWS;
      weight.expand<decltype(kind)::value>(expert, first, out[expert].slice(0, first, SLAB_ROWS));
    });
  });
}

KERNEL(quantised_matmul, Quantised quantised; Array x, bias, ends, out) {
  const Dequantiser weight = {quantised};
  weight.with_kind([&](auto kind) {
    constexpr Kind K = decltype(kind)::value;
    if (!ends) return weight.multiply<K>(team, team.size, 0, x, bias, out);
    const Int tasks = parts(4 * team.size, most(1, least(x.size[0], ends.size[0])));
    for_groups(ends, [&](Int expert, Int start, Int rows) {
      weight.multiply<K>(team, tasks, expert, x.slice(0, start, rows), bias, out.slice(0, start, rows));
    });
  });
}
