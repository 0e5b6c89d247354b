// Matrix products that sum in float32, of weights as they are stored: nothing is packed beforehand.
#include "matmul.h"

#include "product.h"
#include "team.h"

namespace {

constexpr Int WEIGHT_ROWS = 3;
constexpr Int BLOCK_COLUMNS = 192, BLOCK_FLOATS = 48 << 10;  // a packed block stays in the second-level cache
constexpr Int BLOCK_ROWS = 768, GROUP_ROWS = 48;             // whole tiles, and whole vectors

// Dot products of `Rows` rows of x with rows of the weight, which is read once and in order.
template <int Rows, class Stored>
void dots(const float* x, Int x_stride, const Array& weight, float* sums, Int sums_stride) {
  const Int outputs = weight.size[0], depth = weight.size[1], stride = weight.stride[0];
  // Each of the streams is long, which is what the hardware's prefetcher needs.
  const Int apart = parts(outputs, WEIGHT_ROWS);
  for (Int first = 0; first < apart; first++) {
    const Stored* lines[WEIGHT_ROWS];
    UNROLL for (int n = 0; n < WEIGHT_ROWS; n++) lines[n] = weight.as<Stored>() + least(first + n * apart, outputs - 1) * stride;
    Vector partial[WEIGHT_ROWS][Rows] = {};
    auto add = [&](Int at, Int count) ALWAYS {
      UNROLL for (int n = 0; n < WEIGHT_ROWS; n++) {
        Vector values = load(lines[n] + at, count);
        UNROLL for (int row = 0; row < Rows; row++) partial[n][row] += values * load(x + row * x_stride + at);
      }
    };
    constexpr Int PER_LINE = 64 / sizeof(Stored);
    Int at = 0;
    for (; at + PER_LINE <= depth; at += PER_LINE) {
      UNROLL for (int n = 0; n < WEIGHT_ROWS; n++) __builtin_prefetch(lines[n] + at + 16 * PER_LINE);
      UNROLL for (Int part = 0; part < PER_LINE; part += LANES) add(at + part, LANES);
    }
    for (; at < depth; at += LANES) add(at, depth - at);
    UNROLL for (int n = 0; n < WEIGHT_ROWS; n++) UNROLL for (int row = 0; row < Rows; row++)
      sums[row * sums_stride + least(first + n * apart, outputs - 1)] = sum(partial[n][row]);
  }
}

template <class Stored>
constexpr decltype(&dots<1, Stored>) DOTS[FEW_ROWS] = {dots<1, Stored>, dots<2, Stored>, dots<3, Stored>, dots<4, Stored>};

struct Product {
  Array x, weight, out, bias;  // out = x weightᵀ + bias
  bool adds;

  // When memory is the limit.
  void with_few_rows(Team& team, Int tasks) const {
    const Int rows = x.size[0], outputs = weight.size[0], padded = round_up(x.size[1], LANES);
    const Int run = round_up(parts(outputs, tasks * parts(outputs, 1024 * tasks)), LANES), slab = rows > FEW_ROWS ? SLAB_ROWS : run;
    team.share(parts(outputs, run), [&](Int task) {
      auto [wide, sums] = scratch(rows * padded, rows * run);
      widen(x, wide, padded);
      const Array own = weight.slice(0, task * run, run);
      for (Int top = 0; top < own.size[0]; top += slab)
        for (Int row = 0; row < rows; row += FEW_ROWS)
          (weight.bytes == 2 ? DOTS<uint16_t> : DOTS<float>)[least(FEW_ROWS, rows - row) - 1](
              wide + row * padded, padded, own.slice(0, top, slab), sums + row * run + top, run);
      narrow(sums, run, false, out.slice(1, task * run, run), bias ? bias.slice(0, task * run, run) : bias, adds);
    });
  }

  // One factor is packed in panels, whose columns become the lanes of vectors. The other streams past it.
  void in_blocks(Team& team, Int tasks) const {
    // Packing a linear layer's weight would transpose it, which only many rows repay.
    const bool packs_x = weight.stride[1] == 1 && x.size[0] < least(weight.size[0], 2 * BLOCK_COLUMNS);
    const Array &packed = packs_x ? x : weight, &streamed = packs_x ? weight : x;
    const Int width = round_up(parts(packed.size[0], parts(packed.size[0], BLOCK_COLUMNS)), PANEL);
    const Int across = parts(packed.size[0], width);
    Int down = parts(streamed.size[0], BLOCK_ROWS);
    while (across * down % tasks && across * down < 8 * tasks) down++;  // so that no thread is left with an odd one
    const Int height = round_up(parts(streamed.size[0], down), GROUP_ROWS);
    team.share(across * parts(streamed.size[0], height), [&](Int task) {
      const Int left = task % across * width, top = task / across * height;
      float* sums = block(streamed.slice(0, top, height), packed.slice(0, left, width).transposed(), width);
      const Int row = packs_x ? left : top, column = packs_x ? top : left, columns = packs_x ? height : width;
      Array part = out.slice(0, row, packs_x ? width : height).slice(1, column, columns);
      narrow(sums, width, packs_x, part, bias ? bias.slice(0, column, columns) : bias, adds);
    });
  }

  static float* block(Array a, Array b, Int width) {
    const Factors factors = Factors::like(a);
    const Int rows = a.size[0], columns = b.size[1], depth = most(a.size[1], 1);
    const Int deepest = round_up(parts(depth, parts(factors.room(depth), least(BLOCK_FLOATS / width, 1024))), 32);
    const bool in_rows = a.stride[1] == 1;
    const Int held = factors.room(deepest), stride = held + 16;  // not a power of two
    const Int group = in_rows ? TILE_ROWS : GROUP_ROWS;
    auto [sums, panels, lines] = scratch(rows * width, held * width, group * stride);
    for (Int done = 0; done < depth; done += deepest) {
      const Array a_part = a.slice(1, done, deepest), b_part = b.slice(0, done, deepest);
      const Int deep = a_part.size[1], run = b.stride[1] == 1 ? 8 : deepest;
      for (Int top = 0; top < deep; top += run) {
        if (b.stride[1] == 1) b_part.slice(0, top + 2 * run, run).prefetch();
        for (Int left = 0; left < columns; left += PANEL)
          factors.pack(b_part.slice(0, top, run).slice(1, left, PANEL), 0, panels + left * held + factors.room(top) * PANEL, PANEL);
      }
      for (Int row = 0; row < rows; row += TILE_ROWS) {
        Strided own = {lines + row % group * stride, stride, 1};
        if (factors.takes_as_it_is(a_part)) own = {a_part[row].as<float>(), factors.room(a.stride[0]), 1};
        else if (row % group == 0) factors.pack(a_part.slice(0, row, group), 1, lines, stride);
        Array next = in_rows ? a_part.slice(0, row + TILE_ROWS, TILE_ROWS) : Array{};
        for (Int left = 0; left < columns; left += PANEL, next = {})
          factors.product(least(TILE_ROWS, rows - row), least(PANEL, columns - left), deep, own, panels + left * held, PANEL,
                          sums + row * width + left, width, done > 0, next);
      }
    }
    return sums;
  }

  void run(Team& team, Int tasks) const {
    if (!out.size[0] || !out.size[1]) return;
    x.size[0] <= several_rows(x) && weight.stride[1] == 1 ? with_few_rows(team, tasks) : in_blocks(team, tasks);
  }
};

}  // namespace

void multiply_alone(const Array& x, const Array& weight, const Array& bias, const Array& out) {
  std::atomic<Int> tickets = 0;
  Team alone(1, tickets);
  Product{x, weight, out, bias, false}.run(alone, 1);
}

KERNEL(matmul, Array a, b, bias, out; Int adds) { Product{a, b.transposed(), out, bias, bool(adds)}.run(team, team.size); }

KERNEL(grouped_matmul, Array x, matrices, ends, out) {
  const Int tasks = parts(8 * team.size, most(1, least(x.size[0], ends.size[0])));
  for_groups(ends, [&](Int expert, Int start, Int rows) {
    Product{x.slice(0, start, rows), matrices[expert].transposed(), out.slice(0, start, rows), {}, false}.run(team, tasks);
  });
}

KERNEL(grouped_outer, Array left, right, ends, out) {
  for_groups(ends, [&](Int expert, Int start, Int rows) {
    Product{left.slice(0, start, rows).transposed(), right.slice(0, start, rows).transposed(), out[expert], {}, false}
        .run(team, parts(team.size, ends.size[0]));
  });
}
