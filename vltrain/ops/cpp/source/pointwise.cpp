// Kernels that take a row at a time: the residual and its norm, the activation, and the rotary embedding.
#include "team.h"

namespace {

INLINE float inverse_root_mean_square(const Array& line, double eps) {
  Vector squares{};
  for (Int at = 0; at < line.size[0]; at += LANES) squares += line.get(at) * line.get(at);
  return 1 / std::sqrt(sum(squares) / line.size[0] + float(eps));
}

INLINE Vector sigmoid(Vector x) { return 1.f / (1.f + exponential(-x)); }

}  // namespace

KERNEL(add, Array x, update, out; double scale) {
  team.share_rows(x.size[0], x.size[1], [&](Int row) {
    const Array a = x[row], b = update[row], to = out[row];
    for (Int at = 0; at < a.size[0]; at += LANES) to.put(at, a.get(at) + float(scale) * b.get(at));
  });
}

KERNEL(add_norm, Array x, update, weight, summed, normed; double scale, eps) {
  team.share_rows(x.size[0], x.size[1], [&](Int row) {
    const Array line = update ? summed[row] : x[row], to = normed[row];
    for (Int at = 0; update && at < line.size[0]; at += LANES)
      line.put(at, x[row].get(at) + float(scale) * update[row].get(at));
    const float factor = inverse_root_mean_square(line, eps);
    for (Int at = 0; at < line.size[0]; at += LANES) to.put(at, line.get(at) * factor * weight.get(at));
  });
}

// Each row of `weight_sums`, if there are any, takes the weight's gradient from one run of the rows.
KERNEL(norm_backward, Array grad, passing, x, weight, grad_x, weight_sums; double eps) {
  const Int width = x.size[1], run = weight_sums ? parts(x.size[0], weight_sums.size[0]) : 16;
  team.share(parts(x.size[0], most(run, 1)), [&](Int task) {
    for (Int row = task * run; row < least(x.size[0], (task + 1) * run); row++) {
      const Array line = x[row], own = grad[row];
      const float factor = inverse_root_mean_square(line, eps);
      Vector products{};
      for (Int at = 0; at < width; at += LANES) products += own.get(at) * weight.get(at) * line.get(at);
      const float along = sum(products) / width * factor * factor;
      for (Int at = 0; at < width; at += LANES) {
        Vector result = (own.get(at) * weight.get(at) - line.get(at) * along) * factor;
        grad_x[row].put(at, passing ? result + passing[row].get(at) : result);
        if (weight_sums) weight_sums[task].put(at, weight_sums[task].get(at) + own.get(at) * line.get(at) * factor);
      }
    }
  });
}

// x sigmoid(slope x + cubic x³), times `values` and a weight for each row, if those are given.
KERNEL(activate, Array x, values, row_weights, out; double slope, cubic) {
  team.share_rows(x.size[0], x.size[1], [&](Int row) {
    const Array from = x[row], other = values ? values[row] : values, to = out[row];
    const float a = slope, b = cubic, weight = row_weights ? row_weights[row].as<float>()[0] : 1;
    for (Int at = 0; at < to.size[0]; at += LANES) {
      Vector z = from.get(at), y = z * sigmoid(z * (a + b * z * z));
      to.put(at, other ? y * other.get(at) * weight : y * weight);
    }
  });
}

KERNEL(activate_backward, Array grad, x, values, row_weights, grad_x, grad_values, grad_weights; double slope, cubic) {
  team.share_rows(x.size[0], x.size[1], [&](Int row) {
    const Array own = grad[row], from = x[row], to = grad_x[row];
    const float a = slope, b = cubic, weight = row_weights ? row_weights[row].as<float>()[0] : 1;
    Vector for_weight{};
    for (Int at = 0; at < to.size[0]; at += LANES) {
      Vector g = own.get(at), z = from.get(at), s = sigmoid(z * (a + b * z * z));
      Vector through = values ? g * values[row].get(at) : g;
      to.put(at, through * weight * s * (1.f + z * (1.f - s) * (a + 3 * b * z * z)));
      if (values) grad_values[row].put(at, g * weight * z * s);
      for_weight += through * z * s;
    }
    if (row_weights) grad_weights[row].as<float>()[0] = sum(for_weight);
  });
}

// q, k: [T, heads, D]; cos, sin: [T, D / 2]. A `direction` of -1 turns back.
KERNEL(rotate, Array q, k, cos, sin, turned_q, turned_k; double direction) {
  const Int half = cos.size[1];
  team.share_rows(q.size[0], q.size[1] * q.size[2], [&](Int row) {
    for (Int at = 0; at < half; at += LANES) {
      const Vector c = cos[row].get(at), s = sin[row].get(at) * float(direction);
      for (auto [from, to] : {std::pair{q[row], turned_q[row]}, std::pair{k[row], turned_k[row]}})
        for (Int head = 0; head < from.size[0]; head++) {
          Vector x = from[head].get(at, half - at), y = from[head].get(half + at, half - at);
          to[head].put(at, x * c - y * s, half - at);
          to[head].put(half + at, y * c + x * s, half - at);
        }
    }
  });
}
