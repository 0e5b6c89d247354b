// Writing to the KV pool, and attention of one token per sequence straight from it.
#include "product.h"
#include "team.h"

namespace {

constexpr Int TOKENS = 64;

// Turns one head's scores into weights, and brings what it has summed so far to the same scale.
void weigh(float* scores, Int count, float& highest, float& total, float* sums, Int size) {
  const float high = std::max(highest, *std::max_element(scores, scores + count));
  std::fill(scores + count, scores + TOKENS, -INFINITY);
  Vector added{}, shrink = exponential(all(highest - high));
  for (Int key = 0; key < count; key += LANES) {
    store(scores + key, exponential(load(scores + key) - high));
    added += load(scores + key);
  }
  for (Int at = 0; at < size; at += LANES) store(sums + at, load(sums + at) * shrink);
  highest = high;
  total = total * shrink[0] + sum(added);
}

}  // namespace

// keys, values: [slots, KV, D]; k, v: [T, KV, D]. A negative slot is padding.
KERNEL(write_kv, Array keys, values, k, v, slots) {
  team.share_rows(k.size[0], 2 * keys.stride[0], [&](Int row) {
    const Int slot = slots.as<int64_t>()[row];
    for (Int head = 0; head < k.size[1] && slot >= 0; head++) {
      memcpy(keys[slot][head].data, k[row][head].data, k.size[2] * k.bytes);
      memcpy(values[slot][head].data, v[row][head].data, v.size[2] * v.bytes);
    }
  });
}

// q, out: [B, H, D]; table: [B, pages]. A sequence of length 0 is padding.
KERNEL(decode_attention, Array q, keys, values, table, lengths, out; Int page, window; double scale) {
  const Int heads = q.size[1], group = heads / keys.size[1], size = q.size[2], padded = round_up(size, LANES);
  const Int together = q.size[0] * keys.size[1] < team.size ? 1 : group;  // heads that read their keys once
  team.share(q.size[0] * heads / together, [&](Int task) {
    const Int sequence = task * together / heads, first = task * together % heads;
    const Int length = lengths.as<int64_t>()[sequence];
    const int32_t* pages = table[sequence].as<int32_t>();
    const Array own_keys = keys.transposed()[first / group], own_values = values.transposed()[first / group];
    auto [queries, sums, rows, scores, highest, total] =
        scratch(together * padded, together * padded, TOKENS * padded, together * TOKENS, together, together);
    widen(q[sequence].slice(0, first, together), queries, padded);
    std::fill_n(sums, together * padded, 0.f);
    std::fill_n(highest, together, -1e30f);
    std::fill_n(total, together, 0.f);

    // Calls `each` with the pool's runs that hold a block of tokens, and their places in it.
    auto for_runs = [&](const Array& pool, Int start, auto each) {
      for (Int token = start, stop = least(length, start + TOKENS), count; token < stop; token += count) {
        count = least(page - token % page, stop - token);
        each(pool.slice(0, pages[token / page] * page + token % page, count), token - start);
      }
    };
    auto prefetch = [&](const Array& run, Int) {
      for (Int row = 0; row < run.size[0]; row++)
        for (Int byte = 0; byte < size * run.bytes; byte += 64) __builtin_prefetch(run[row].data + byte, 0, 2);
    };
    for (Int start = window ? most(0, length - window) : 0; start < length; start += TOKENS) {
      const Int count = least(TOKENS, length - start);
      for_runs(own_values, start, prefetch);
      for_runs(own_keys, start, [&, rows = rows](const Array& run, Int at) { widen(run, rows + at * padded, padded); });
      for (Int head = 0; head < together; head++) {
        for (Int key = 0; key < count; key += LANES) {
          Vector partial[LANES] = {}, dots{};
          for (Int at = 0; at < size; at += LANES)
            UNROLL for (int i = 0; i < LANES; i++) partial[i] += load(queries + head * padded + at) * load(rows + (key + i) * padded + at);
          transpose(partial, EachLane{});
          UNROLL for (int i = 0; i < LANES; i++) dots += partial[i];
          store(scores + head * TOKENS + key, dots * float(scale));
        }
        weigh(scores + head * TOKENS, count, highest[head], total[head], sums + head * padded, size);
      }
      for_runs(own_keys, start + TOKENS, prefetch);
      for_runs(own_values, start, [&, rows = rows](const Array& run, Int at) { widen(run, rows + at * padded, padded); });
      Factors{}.product(together, size, count, {scores, TOKENS, 1}, rows, padded, sums, padded, true);
    }
    for (Int head = 0; head < together; head++)
      for (Int at = 0; at < size; at += LANES)
        out[sequence][first + head].put(at, length ? load(sums + head * padded + at) / total[head] : Vector{});
  });
}
