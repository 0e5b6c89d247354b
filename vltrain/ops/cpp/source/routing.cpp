// Choosing each token's experts, and carrying its row to them and back.
#include "team.h"

// logits, probabilities: [T, experts]; weights, chosen: [T, top_k].
KERNEL(choose_experts, Array logits, probabilities, weights, chosen; Int renormalise) {
  const Int experts = logits.size[1], top_k = chosen.size[1];
  team.share_rows(logits.size[0], experts * top_k, [&](Int row) {
    auto [left] = scratch(experts);
    float *own = probabilities[row].as<float>(), *top = weights[row].as<float>(), total = 0, kept = 0;
    widen(logits.slice(0, row, 1), left, 0);
    const float highest = *std::max_element(left, left + experts);
    for (Int expert = 0; expert < experts; expert++) total += own[expert] = std::exp(left[expert] - highest);
    for (Int expert = 0; expert < experts; expert++) {
      own[expert] /= total;
      left[expert] = own[expert] >= 0 ? own[expert] : 0;  // even a row of NaN gets different experts
    }
    for (Int rank = 0; rank < top_k; rank++) {
      const Int expert = chosen[row].as<int64_t>()[rank] = std::max_element(left, left + experts) - left;
      kept += top[rank] = own[expert];
      left[expert] = -1;
    }
    for (Int rank = 0; renormalise && rank < top_k; rank++) top[rank] /= kept;
  });
}

// A stable counting sort. chosen, order, places: [T top_k]; ends: [experts].
KERNEL(sort_by_expert, Array chosen, order, places, ends) {
  team.share(1, [&](Int) {
    const int64_t* experts = chosen.as<int64_t>();
    int32_t* next = ends.as<int32_t>();
    std::fill_n(next, ends.size[0], 0);
    for (Int choice = 0; choice < chosen.size[0]; choice++) next[experts[choice]]++;
    for (Int expert = 0, start = 0; expert < ends.size[0]; expert++) start += std::exchange(next[expert], start);
    for (Int choice = 0; choice < chosen.size[0]; choice++)
      order.as<int64_t>()[places.as<int64_t>()[choice] = next[experts[choice]]++] = choice;
  });
}

// out[i] is the sum of rows[indices[i, j] / divisor] over j.
KERNEL(sum_rows, Array rows, indices, out; Int divisor) {
  team.share_rows(out.size[0], out.size[1] * indices.size[1], [&](Int row) {
    const Int width = out.size[1];
    auto [sums] = scratch(width);
    for (Int term = 0; term < indices.size[1]; term++) {
      const Array line = rows[indices[row].as<int64_t>()[term] / divisor];
      for (Int at = 0; at < width; at += LANES) store(sums + at, term ? load(sums + at) + line.get(at) : line.get(at));
    }
    narrow(sums, 0, false, out.slice(0, row, 1));
  });
}
