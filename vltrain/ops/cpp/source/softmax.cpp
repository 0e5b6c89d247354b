// The two passes that cross-entropy makes over a chunk of logits [rows, columns], of which the first `held` count.
#include "team.h"

namespace {

INLINE Vector scaled_logits(const Array& line, Int at, Int held, float scale) {
  return lane_numbers(EachLane{}) < float(held - at) ? line.get(at) * scale : all(-INFINITY);
}

}  // namespace

KERNEL(logsumexp, Array logits, out; Int held; double scale) {
  team.share_rows(logits.size[0], held, [&](Int row) {
    const Array line = logits[row];
    Vector highs = all(-1e30f), total{};
    for (Int at = 0; at < held; at += LANES) highs = larger(scaled_logits(line, at, held, scale), highs);
    const float highest = largest(highs);
    double added = 0;  // float32 would lose the small terms of a large vocabulary
    for (Int start = 0; start < held; start += 32 * LANES, added += sum(total), total = Vector{})
      for (Int at = start; at < least(held, start + 32 * LANES); at += LANES)
        total += exponential(scaled_logits(line, at, held, scale) - highest);
    out.as<float>()[row] = highest + std::log(added);
  });
}

KERNEL(softmax_gradient, Array logits, logsumexp, targets, row_weights; Int held; double scale) {
  team.share_rows(logits.size[0], logits.size[1], [&](Int row) {
    const Array line = logits[row];
    const float total = logsumexp.as<float>()[row], weight = row_weights ? row_weights.as<float>()[row] : 1;
    const Int target = targets.as<int64_t>()[row];
    for (Int at = 0; at < line.size[0]; at += LANES) {
      Vector shares = exponential(scaled_logits(line, at, held, scale) - total);
      line.put(at, (lane_numbers(EachLane{}) == float(target - at) ? shares - 1.f : shares) * weight);
    }
  });
}
