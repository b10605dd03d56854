// A full or sampled softmax's losses and gradients, for a few tokens at a time. The equations are
// in model/heads.py.
#pragma once

#include <cmath>

#include "product.h"

struct Head {
  Matrix hidden;                  // [N, width]
  Matrix table, bias;             // [words, width] and [1, words]
  const std::int32_t* targets;    // [N]
  const float* weights;           // [N]
  Index sampled;                  // 0 for the full softmax.
  const std::int32_t* negatives;  // [sampled]
  const float* log_q;       // [sampled]
  float* losses;
  Matrix d_hidden, d_table, d_bias;
};

// `to` += factor x `from`
inline void add_row(float* to, float factor, const float* from, Index width) {
  for (Index i = 0; i < width; i += LANES)
    store(to + i, load(to + i, width - i) + factor * load(from + i, width - i), width - i);
}

template <bool BFLOAT16>
class Softmax {
 public:
  Softmax(const Allocate& allocate, Index team_size, const Head& head)
      : a_(head), products_(allocate, team_size), table_(a_.table), bias_(a_.bias),
        d_table_(a_.d_table), d_bias_(a_.d_bias) {
    auto matrix = [&](Index rows, Index width) { return padded(allocate, rows, width); };
    const Index tokens = a_.hidden.rows, width = a_.hidden.width;
    if (a_.sampled) {
      table_ = matrix(a_.sampled, width), d_table_ = matrix(a_.sampled, width);
      bias_ = matrix(1, a_.sampled), d_bias_ = matrix(1, a_.sampled);
      d_own_ = matrix(1, tokens).data;
    }
    // The table is packed again for each chunk, so a chunk's logits may be as large as that.
    const Index most = std::max({FEWEST_TOKENS, width, CACHED_LOGITS / table_.rows});
    logits_ = matrix(ceil_div(tokens, ceil_div(tokens, most)), table_.rows);
  }

  void operator()(Member& me) const {
    me.share(a_.sampled, 64, [&](Index k) {
      std::copy_n(a_.table.row(a_.negatives[k]), table_.width, table_.row(k));
      bias_.data[k] = a_.bias.data[a_.negatives[k]] - a_.log_q[k];
    });
    for (Index first = 0; first < a_.hidden.rows; first += logits_.rows) {
      const Index count = std::min(logits_.rows, a_.hidden.rows - first);
      const Matrix hidden = a_.hidden.some_rows(first, count), logits = logits_.some_rows(0, count);
      products_.multiply(me, over_columns(hidden), over_columns(table_), logits);
      me.share(count, 4, [&](Index i) { to_gradient(first + i, logits.row(i)); });
      products_.multiply(me, over_columns(logits), over_rows(table_), a_.d_hidden.some_rows(first, count));
      products_.multiply(me, over_rows(logits), over_rows(hidden), d_table_, first > 0);
      sum_columns(me, logits, d_bias_, first > 0);
    }
    if (a_.sampled) me.share(me.team_size, [&](Index part) { scatter(part, me.team_size); });
  }

 private:
  static constexpr Index FEWEST_TOKENS = 96, CACHED_LOGITS = 1 << 20;
  const Head a_;
  const Products<BFLOAT16> products_;
  Matrix table_, bias_, d_table_, d_bias_;  // Of the negatives, or of all words.
  Matrix logits_;
  float* d_own_ = nullptr;  // For each target's logit.

  float own_logit(Index n) const {
    Vec sums{};
    for (Index v = 0; v < a_.hidden.vectors(); ++v)
      sums += a_.hidden[v].load(n) * a_.table[v].load(a_.targets[n]);
    return sum_of(sums) + a_.bias.data[a_.targets[n]];
  }

  // Turns token n's products into the gradient for them. The target stands apart from the others.
  void to_gradient(Index n, float* logits) const {
    const Index count = table_.rows;
    const std::int32_t target = a_.targets[n];
    const float own = a_.sampled ? own_logit(n) : logits[target] + bias_.data[target];
    Ints lanes;
    for (Index i = 0; i < LANES; ++i) lanes[i] = i;
    Vec *all = as_vectors(logits), peaks = splat(own), sums{};
    for (std::int32_t v = 0, k = 0; k < count; ++v, k += LANES) {
      const Ints words = a_.sampled ? (Ints)load(a_.negatives + k, count - k) : lanes + k;
      Vec x = all[v] + load(bias_.data + k, count - k);
      x = words == target ? splat(-INFINITY) : x;
      all[v] = x = lanes < std::int32_t(count - k) ? x : splat(-INFINITY);
      peaks = x > peaks ? x : peaks;
    }
    const float peak = max_of(peaks);
    for (Index v = 0; v < logits_.vectors(); ++v) sums += all[v] = exp_of(all[v] - peak);
    const float others = sum_of(sums), total = others + std::exp(own - peak);
    const float factor = a_.weights[n] / total;
    for (Index v = 0; v < logits_.vectors(); ++v) all[v] *= factor;
    (a_.sampled ? d_own_[n] : logits[target]) = -others * factor;
    a_.losses[n] = std::log(total) + peak - own;
  }

  // The gradients for one part of the words, from the negatives' and the targets'.
  void scatter(Index part, Index parts) const {
    const Index width = a_.table.width;
    const Index first = a_.table.rows * part / parts, stop = a_.table.rows * (part + 1) / parts;
    std::fill(a_.d_table.row(first), a_.d_table.row(stop), 0);
    std::fill(a_.d_bias.data + first, a_.d_bias.data + stop, 0);
    for (Index k = 0; k < a_.sampled; ++k) {
      if (const Index word = a_.negatives[k]; first <= word && word < stop) {
        add_row(a_.d_table.row(word), 1, d_table_.row(k), width);
        a_.d_bias.data[word] += d_bias_.data[k];
      }
    }
    for (Index n = 0; n < a_.hidden.rows; ++n) {
      if (const Index word = a_.targets[n]; first <= word && word < stop) {
        add_row(a_.d_table.row(word), d_own_[n], a_.hidden.row(n), width);
        add_row(a_.d_hidden.row(n), d_own_[n], a_.table.row(word), width);
        a_.d_bias.data[word] += d_own_[n];
      }
    }
  }
};
