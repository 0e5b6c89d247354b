#include "quantised.h"
#include "matmul.h"
#include "team.h"

#if HAS_WHOLE_DOTS
namespace {

constexpr Int BLOCK = 2 * RUN;        // with 4 bits, each half of a register takes one of a block's runs
constexpr Int COLUMNS_PER_SUM = 2048;  // of 8-bit weights, before 32 bits could overflow
constexpr float TABLE_UNIT = 4095;     // for the same reason

INLINE __m256i load_whole(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
INLINE Integers multiply_pairs(__m256i quants, const int16_t* x) { return Integers(_mm256_madd_epi16(quants, load_whole(x))); }

// Gives the value of one unit. With `interleaves`, a block's two runs take turns, eight values at a time.
float to_whole(const Array& row, Int padded, bool interleaves, int16_t* to) {
  Vector sizes{}, faults{};
  for (Int at = 0; at < row.size[0]; at += LANES) {
    const Vector values = row.get(at);
    sizes = larger(sizes, larger(values, -values)), faults += values * 0.f;
  }
  const float unit = std::max(largest(sizes), 1e-30f) / 32767;
  for (Int at = 0; at < padded; at += LANES) {
    const __m256i whole = _mm256_cvtps_epi32(at < row.size[0] ? row.get(at) * (1 / unit) : Vector{});
    const Int place = interleaves ? at / BLOCK * BLOCK + at % RUN * 2 + at % BLOCK / RUN * LANES : at;
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + place),
                     _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
  }
  return unit + sum(faults);  // which is NaN unless all are finite
}

struct Dots {
  const Quantised& weight;
  Int expert, padded, room, sums_stride;
  const int32_t* groups;  // of each run
  float* scales;          // scratch
  __m256i low_bytes, high_bytes;  // of the table's values

  // These take `Rows` rows of x, with each group's total, and `count` of the weight's.
  template <int Rows>
  void of_bytes(Int first, Int count, const int16_t* x, const float*, float* sums) const {
    constexpr int LINES = Rows < FEW_ROWS ? STREAMS : 2;
    const Int apart = parts(count, LINES), columns = round_up(weight.columns, RUN);
    for (Int step = 0; step < apart; step++) {
      const char* lines[LINES];
      UNROLL for (int n = 0; n < LINES; n++) lines[n] = weight.line(expert, first + least(step + n * apart, count - 1));
      float totals[LINES][Rows] = {};
      for (Int start = 0; start < columns; start += COLUMNS_PER_SUM) {
        Integers partial[LINES][Rows] = {};
        for (Int at = start, stop = least(columns, start + COLUMNS_PER_SUM); at < stop; at += RUN) {
          UNROLL for (int n = 0; n < LINES; n++) __builtin_prefetch(lines[n] + at + 1024);
          UNROLL for (Int half = at; half < at + RUN; half += 16) UNROLL for (int n = 0; n < LINES; n++) {
            const __m256i quants = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(lines[n] + half)));
            UNROLL for (int row = 0; row < Rows; row++) partial[n][row] += multiply_pairs(quants, x + row * padded + half);
          }
        }
        UNROLL for (int n = 0; n < LINES; n++) UNROLL for (int row = 0; row < Rows; row++) totals[n][row] += sum(as_floats(partial[n][row]));
      }
      UNROLL for (int n = 0; n < LINES; n++) {
        const Int own = least(step + n * apart, count - 1);
        const float scale = weight.scale_of_row(expert, first + own);
        UNROLL for (int row = 0; row < Rows; row++) sums[row * sums_stride + own] = totals[n][row] * scale;
      }
    }
  }

  template <Kind K, int Rows>
  void of_nibbles(Int first, Int count, const int16_t* x, const float* totals, float* sums) const {
    const Int runs = parts(weight.columns, RUN);
    float* zeros = scales + room;
    for (Int own = 0; own < count; own++) {
      const char* line = weight.line(expert, first + own);
      weight.groups_of(expert, first + own, scales, zeros);
      Vector partial[Rows] = {};
      auto add = [&](Int run, __m256i bytes) ALWAYS {
        const __m256i mask = _mm256_set1_epi8(15), nibbles[] = {bytes & mask, _mm256_srli_epi16(bytes, 4) & mask};
        Integers whole[Rows] = {};
        UNROLL for (int half = 0; half < 2; half++) {
          const __m256i low = K == TABLE ? _mm256_shuffle_epi8(low_bytes, nibbles[half]) : nibbles[half];
          const __m256i high = K == TABLE ? _mm256_shuffle_epi8(high_bytes, nibbles[half]) : __m256i{};
          const __m256i values[] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
          UNROLL for (int row = 0; row < Rows; row++) UNROLL for (int part = 0; part < 2; part++)
            whole[row] += multiply_pairs(values[part], x + row * padded + run * RUN + (2 * half + part) * 16);
        }
        const Vector scale = _mm256_blend_ps(all(scales[groups[run]]), all(scales[groups[run + 1]]), 0xF0);
        UNROLL for (int row = 0; row < Rows; row++) partial[row] += as_floats(whole[row]) * scale;
      };
      Int run = 0;
      for (; run + 1 < runs; run += 2) {
        __builtin_prefetch(line + run * RUN_BYTES<K> + 2048);
        add(run, load_whole(line + run * RUN_BYTES<K>));
      }
      if (run < runs) add(run, _mm256_zextsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(line + run * RUN_BYTES<K>))));
      UNROLL for (int row = 0; row < Rows; row++) {
        for (Int at = 0; K == INT4 && at < room; at += LANES)
          partial[row] -= load(scales + at) * (load(zeros + at) + 8.f) * load(totals + row * room + at);
        sums[row * sums_stride + own] = sum(partial[row]);
      }
    }
  }

  // Gives the value of one unit.
  float take_table() {
    const float* table = weight.table.as<float>();
    float size = 1e-30f;
    for (int quant = 0; quant < 16; quant++) size = std::max(size, std::abs(table[quant]));
    char bytes[2][32];
    for (int quant = 0; quant < 32; quant++) {
      const long whole = lrintf(table[quant % 16] / size * TABLE_UNIT);
      bytes[0][quant] = char(whole), bytes[1][quant] = char(whole >> 8);
    }
    low_bytes = load_whole(bytes[0]), high_bytes = load_whole(bytes[1]);
    return size / TABLE_UNIT;
  }
};

constexpr decltype(&Dots::of_bytes<1>) BY_KIND[][FEW_ROWS] = {
    {&Dots::of_nibbles<INT4, 1>, &Dots::of_nibbles<INT4, 2>, &Dots::of_nibbles<INT4, 3>, &Dots::of_nibbles<INT4, 4>},
    {&Dots::of_nibbles<TABLE, 1>, &Dots::of_nibbles<TABLE, 2>, &Dots::of_nibbles<TABLE, 3>, &Dots::of_nibbles<TABLE, 4>},
    {&Dots::of_bytes<1>, &Dots::of_bytes<2>, &Dots::of_bytes<3>, &Dots::of_bytes<4>}};

}  // namespace

void whole_dots(const Quantised& weight, Int expert, Int first, const Array& x, const Array& bias, const Array& out) {
  const Int rows = x.size[0], count = out.size[1], stride = round_up(count, LANES);
  const Int padded = round_up(weight.columns, BLOCK), room = weight.room_for_groups();
  auto [whole_memory, group_memory, units, totals, scales, sums] =
      scratch(rows * padded / 2, padded / RUN, rows, rows * room, 2 * room, rows * stride);
  int16_t* whole = reinterpret_cast<int16_t*>(whole_memory);
  int32_t* groups = reinterpret_cast<int32_t*>(group_memory);
  Dots dots = {weight, expert, padded, room, stride, groups, scales};
  const float table_unit = weight.kind == TABLE ? dots.take_table() : 1.f;
  for (Int run = 0, index = 0, next = weight.group; run < padded / RUN; run++) {
    if (run * RUN == next && next < weight.columns) index++, next += weight.group;
    groups[run] = index;
  }
  std::fill_n(scales, 2 * room, 0.f);
  std::fill_n(totals, rows * room, 0.f);
  for (Int row = 0; row < rows; row++) {
    units[row] = to_whole(x[row], padded, weight.kind != INT8, whole + row * padded) * table_unit;
    for (Int run = 0; weight.kind == INT4 && run < padded / RUN; run += 2) {
      Integers both{};
      for (Int at = 0; at < BLOCK; at += 16) both += multiply_pairs(_mm256_set1_epi16(1), whole + row * padded + run * RUN + at);
      totals[row * room + groups[run]] += both[0] + both[1] + both[2] + both[3];
      totals[row * room + groups[run + 1]] += both[4] + both[5] + both[6] + both[7];
    }
  }
  for (Int top = 0, slab = rows > FEW_ROWS ? SLAB_ROWS : count; top < count; top += slab)
    for (Int row = 0; row < rows; row += FEW_ROWS)
      (dots.*BY_KIND[weight.kind][least(FEW_ROWS, rows - row) - 1])(first + top, least(slab, count - top), whole + row * padded,
                                                                    totals + row * room, sums + row * stride + top);
  for (Int row = 0; row < rows; row++)
    for (Int at = 0; at < stride; at += LANES) store(sums + row * stride + at, load(sums + row * stride + at) * units[row]);
  narrow(sums, stride, false, out, bias);
}
#endif
