// Attention within packed sequences, a block of keys at a time, so that the scores never leave the cache.
// Scores are held as [key, query]: with queries in the lanes, the softmax needs no sums across a vector.
#include "product.h"
#include "team.h"

namespace {

constexpr Int QUERIES = 256, KEYS = 96;

struct Sequence {
  Int first_query, queries, first_key, keys;
  bool causal;
  Int window;  // 0 for none

  Sequence(const Array& offsets, const Array& key_offsets, Int index, Int causal, Int window)
      : first_query(offsets.as<int32_t>()[index]),
        queries(offsets.as<int32_t>()[index + 1] - first_query),
        first_key(key_offsets.as<int32_t>()[index]),
        keys(key_offsets.as<int32_t>()[index + 1] - first_key),
        causal(causal),
        window(window) {}

  // A query sees the keys from `begin` to before `end`. The queries are the sequence's last tokens.
  Int begin(Int query) const { return window ? most(0, query + keys - queries + 1 - window) : 0; }
  Int end(Int query) const { return causal ? least(keys, query + keys - queries + 1) : keys; }

  Array query_rows(const Array& all, Int head) const { return all.transposed()[head].slice(0, first_query, queries); }
  Array key_rows(const Array& all, Int head) const { return all.transposed()[head].slice(0, first_key, keys); }

  // Sets to minus infinity what a panel of queries must not see of `count` keys.
  void hide(float* scores, Int query, Int key, Int count) const {
    if (key + count <= end(query) && key >= begin(query + PANEL - 1)) return;
    for (Int row = 0; row < count; row++)
      for (Int lane = 0; lane < PANEL; lane += LANES) {
        Vector behind = lane_numbers(EachLane{}) + float(query + lane + keys - queries - key - row);
        auto is_seen = behind >= (causal ? 0.f : -INFINITY) && behind < (window ? float(window) : INFINITY);
        store(scores + row * PANEL + lane, is_seen ? load(scores + row * PANEL + lane) : all(-INFINITY));
      }
  }
};

void multiply_rows(float* rows, Int count, Vector factor) {
  for (Int row = 0; row < count; row++) store(rows + row * PANEL, load(rows + row * PANEL) * factor);
}

template <bool Roughly>
INLINE Vector weight_of(Vector score, float scale, Vector highest) {
#if HAS_PAIRS
  if constexpr (Roughly) return rough_power_of_two(score * (scale * float(M_LOG2E)) - highest * float(M_LOG2E));
#endif
  return exponential(score * scale - highest);
}

// Turns a vector of queries' scores into weights, and brings what they have summed so far to the same scale.
template <bool Roughly>
void soften(float* scores, Int keys, float scale, float* highest, float* total, float* sums, Int size) {
  Vector before = load(highest), high = before, added{};
  _Pragma("GCC unroll 4") for (Int key = 0; key < keys; key++) high = larger(load(scores + key * PANEL) * scale, high);
  for (Int key = 0; key < keys; key++) {
    Vector weight = weight_of<Roughly>(load(scores + key * PANEL), scale, high);
    store(scores + key * PANEL, weight);
    added += weight;
  }
  Vector shrink = exponential(before - high);
  store(highest, high);
  store(total, load(total) * shrink + added);
  multiply_rows(sums, size, shrink);
}

void pack_in_panels(Factors factors, const Array& rows, float* panels) {
  for (Int row = 0; row < rows.size[0]; row += PANEL)
    factors.pack(rows.slice(0, row, PANEL).transposed(), 0, panels + row * rows.size[1], PANEL);
}

void narrow_from_panels(const float* panels, const Array& rows) {
  for (Int row = 0; row < rows.size[0]; row += PANEL)
    narrow(panels + row * rows.size[1], PANEL, true, rows.slice(0, row, PANEL));
}

}  // namespace

// q, out: [T, H, D]; k, v: [L, KV, D]; logsumexp: [H, T].
KERNEL(attention, Array q, k, v, offsets, key_offsets, out, logsumexp; Int causal, window; double scale) {
  const Int heads = q.size[1], group = heads / k.size[1], size = q.size[2], padded = round_up(size, LANES);
  const Factors factors = Factors::like(q);
  for (Int index = 0; index + 1 < offsets.size[0]; index++) {
    const Sequence own(offsets, key_offsets, index, causal, window);
    const Int blocks = parts(own.queries, QUERIES);
    team.share(blocks * heads, [&](Int task) {
      auto [queries, sums, keys, values, scores, highest, total] =
          scratch(QUERIES * size, QUERIES * size, KEYS * padded, KEYS * padded, KEYS * PANEL, QUERIES, QUERIES);
      const Int head = task / blocks, first = task % blocks * QUERIES, count = least(QUERIES, own.queries - first);
      pack_in_panels(factors, own.query_rows(q, head).slice(0, first, count), queries);
      std::fill_n(sums, round_up(count, PANEL) * size, 0.f);
      std::fill_n(highest, QUERIES, -1e30f);
      std::fill_n(total, QUERIES, 0.f);
      for (Int key = own.begin(first); key < own.end(first + count - 1); key += KEYS) {
        factors.pack(own.key_rows(k, head / group).slice(0, key, KEYS), 1, keys, padded);
        factors.pack(own.key_rows(v, head / group).slice(0, key, KEYS), 0, values, padded);
        for (Int at = 0; at < count; at += PANEL) {
          const Int width = least(PANEL, count - at), seen = least(KEYS, own.end(first + at + width - 1) - key);
          if (seen <= 0 || key + seen <= own.begin(first + at)) continue;
          factors.product(seen, width, size, {keys, padded, 1}, queries + at * size, PANEL, scores, PANEL, false);
          own.hide(scores, first + at, key, seen);
          for (Int lane = 0; lane < width; lane += LANES)
            (factors.paired ? soften<true> : soften<false>)(scores + lane, seen, scale, highest + at + lane, total + at + lane,
                                                            sums + at * size + lane, size);
          const float* weights = factors.repacked(scores, seen, width, 0, scores);
          factors.product(size, width, seen, {values, 1, padded}, weights, PANEL, sums + at * size, PANEL, true);
        }
      }
      for (Int at = 0; at < count; at += LANES)
        multiply_rows(sums + at / PANEL * PANEL * size + at % PANEL, size, 1.f / load(total + at));
      narrow_from_panels(sums, own.query_rows(out, head).slice(0, first, count));
      for (Int at = 0; at < count; at++)
        logsumexp[head].as<float>()[own.first_query + first + at] = highest[at] + std::log(total[at]);
    });
  }
}

// A task is a whole KV head, so that no two threads add to one gradient.
KERNEL(attention_backward, Array grad, q, k, v, offsets, key_offsets, out, logsumexp, grad_q, grad_k, grad_v;
       Int causal, window; double scale) {
  const Int group = q.size[1] / k.size[1], size = q.size[2], padded = round_up(size, LANES);
  const Int block = QUERIES * padded, run = KEYS * padded, tile = KEYS * PANEL;
  const Factors factors = Factors::like(q);
  for (Int index = 0; index + 1 < offsets.size[0]; index++) {
    const Sequence own(offsets, key_offsets, index, causal, window);
    team.share(k.size[1], [&](Int kv_head) {
      auto [key_sums, value_sums, query_sums, q_rows, q_panels, grad_rows, grad_panels, keys, key_columns, values,
            weights, slopes, means, logs] = scratch(own.keys * padded, own.keys * padded, block, block, block, block,
                                                    block, run, run, run, tile, tile, QUERIES, QUERIES);
      std::fill_n(key_sums, own.keys * padded, 0.f);
      std::fill_n(value_sums, own.keys * padded, 0.f);
      for (Int head = kv_head * group; head < (kv_head + 1) * group; head++)
        for (Int first = 0; first < own.queries; first += QUERIES) {
          auto rows_of = [&](const Array& all) { return own.query_rows(all, head).slice(0, first, QUERIES); };
          const Int count = rows_of(q).size[0];
          factors.pack(rows_of(q), 0, q_rows, padded), pack_in_panels(factors, rows_of(q), q_panels);
          factors.pack(rows_of(grad), 0, grad_rows, padded), pack_in_panels(factors, rows_of(grad), grad_panels);
          std::fill_n(query_sums, block, 0.f);
          std::fill_n(means, QUERIES, 0.f);
          std::fill_n(logs, QUERIES, 0.f);
          std::copy_n(logsumexp[head].as<float>() + own.first_query + first, count, logs);
          for (Int row = 0; row < count; row++)
            for (Int at = 0; at < size; at += LANES)
              means[row] += sum(rows_of(grad)[row].get(at) * rows_of(out)[row].get(at));
          for (Int key = own.begin(first); key < own.end(first + count - 1); key += KEYS) {
            factors.pack(own.key_rows(k, kv_head).slice(0, key, KEYS), 1, keys, padded);
            factors.pack(own.key_rows(k, kv_head).slice(0, key, KEYS), 0, key_columns, padded);
            factors.pack(own.key_rows(v, kv_head).slice(0, key, KEYS), 1, values, padded);
            for (Int at = 0; at < count; at += PANEL) {
              const Int width = least(PANEL, count - at), seen = least(KEYS, own.end(first + at + width - 1) - key);
              if (seen <= 0 || key + seen <= own.begin(first + at)) continue;
              factors.product(seen, width, size, {keys, padded, 1}, q_panels + at * size, PANEL, weights, PANEL, false);
              factors.product(seen, width, size, {values, padded, 1}, grad_panels + at * size, PANEL, slopes, PANEL, false);
              own.hide(weights, first + at, key, seen);
              for (Int lane = 0; lane < width; lane += LANES)
                for (Int cell = lane; cell < seen * PANEL; cell += PANEL) {
                  Vector weight = exponential(load(weights + cell) * float(scale) - load(logs + at + lane));
                  store(weights + cell, weight);
                  store(slopes + cell, weight * (load(slopes + cell) - load(means + at + lane)) * float(scale));
                }
              auto add_over_queries = [&, spare = weights](float* cells, const float* rows, float* sums) {
                factors.product(seen, size, width, {factors.repacked(cells, seen, width, 1, spare), PANEL, 1},
                                rows + factors.room(at) * padded, padded, sums + key * padded, padded, true);
              };
              add_over_queries(weights, grad_rows, value_sums);
              add_over_queries(slopes, q_rows, key_sums);
              factors.product(size, width, seen, {key_columns, 1, padded}, factors.repacked(slopes, seen, width, 0, slopes),
                              PANEL, query_sums + at * size, PANEL, true);
            }
          }
          narrow_from_panels(query_sums, rows_of(grad_q));
        }
      narrow(key_sums, padded, false, own.key_rows(grad_k, kv_head));
      narrow(value_sums, padded, false, own.key_rows(grad_v, kv_head));
    });
  }
}
