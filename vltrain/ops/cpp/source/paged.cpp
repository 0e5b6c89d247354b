// Writing to the KV pool, and attention of one token per sequence straight from it.
#include "product.h"
#include "team.h"

namespace {

constexpr Int TOKENS = 64, KEY_STRIDE = TOKENS + LANES;  // a run of keys may begin in the middle of a vector

// Turns one head's scores into weights, and brings what it has summed so far to the same scale.
void weigh(float* scores, Int count, float scale, float& highest, float& total, float* sums, Int size) {
  Vector highs = all(highest);
  for (Int key = 0; key < count; key += LANES) {
    store(scores + key, lane_numbers(EachLane{}) < float(count - key) ? load(scores + key) * scale : all(-INFINITY));
    highs = larger(load(scores + key), highs);
  }
  const float high = largest(highs);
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
  // A task takes as many heads as still leaves work for each thread: a token's keys lie together, and are read once.
  const Int together = q.size[0] >= 2 * team.size ? heads : q.size[0] * keys.size[1] >= team.size ? group : 1;
  const Int alike = least(together, group);
  const Factors factors = Factors::like(q);
  team.share(q.size[0] * heads / together, [&](Int task) {
    const Int sequence = task * together / heads, first = task * together % heads;
    const Int length = lengths.as<int64_t>()[sequence];
    const int32_t* pages = table[sequence].as<int32_t>();
    auto [queries, sums, rows, scores, highest, total] =
        scratch(together * padded, together * padded, KEY_STRIDE * padded, alike * TOKENS, together, together);
    factors.pack(q[sequence].slice(0, first, together), 1, queries, padded);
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
    // Reading in the order of memory keeps many fetches under way, which prefetch instructions did not.
    auto touch = [&](const Array& run, Int) {
      for (Int row = 0; row < run.size[0]; row++)
        for (Int byte = 0; byte < run.size[1] * size * run.bytes; byte += 64) (void)*(volatile char*)(run[row].data + byte);
    };
    for (Int start = window ? most(0, length - window) : 0; start < length; start += TOKENS)
      for (Int head = 0; head < together; head += alike) {
        const Int count = least(TOKENS, length - start), kv_head = (first + head) / group;
        const Array own_keys = keys.transposed()[kv_head], own_values = values.transposed()[kv_head];
        if (!head)
          for (const Array& pool : {keys, values}) for_runs(pool.slice(1, kv_head, together / alike), start, touch);
        for_runs(own_keys, start, [&, rows = rows](const Array& run, Int at) { factors.pack(run.transposed(), 0, rows + at, KEY_STRIDE); });
        factors.product(alike, count, size, {queries + head * padded, padded, 1}, rows, KEY_STRIDE, scores, TOKENS, false);
        for (Int own = head; own < head + alike; own++)
          weigh(scores + (own - head) * TOKENS, count, scale, highest[own], total[own], sums + own * padded, size);
        for_runs(own_values, start, [&, rows = rows](const Array& run, Int at) { widen(run, rows + at * padded, padded); });
        Factors{}.product(alike, size, count, {scores, TOKENS, 1}, rows, padded, sums + head * padded, padded, true);
      }
    for (Int head = 0; head < together; head++)
      for (Int at = 0; at < size; at += LANES)
        out[sequence][first + head].put(at, length ? load(sums + head * padded + at) / total[head] : Vector{});
  });
}
