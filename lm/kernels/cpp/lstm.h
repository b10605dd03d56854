// One LSTM layer over a window, and its gradient. The equations are in model/cells.py.
//
// N is T x B. A *block* is LANES units. The recurrent matrix is packed once for the window. At each
// time step a task multiplies a few of its columns, applies the gates to the sums while they are in
// the cache, and writes its part of the next step's left operand, ready packed.
#pragma once

#include "product.h"

constexpr Index CANDIDATE = 2;  // Its place among the four gates.

struct Layer {
  Index time, rows, units;
  Matrix x;                  // [N, width]
  Matrix kernel, recurrent;  // With the gates as groups.
  Matrix first_h, first_c;   // [B, units]
  const float* keep;         // [N], or null: 0 where the state is reset.
  Matrix candidate_mask;     // [N, units], or no rows.
  Matrix h, c;               // [N, units], after each step.
  Matrix gates;              // [N, blocks x 4 x LANES], padded, after their sigmoid or tanh.

  Index blocks() const { return ceil_div(units, LANES); }
  float kept(Index n) const { return keep && n < time * rows ? keep[n] : 1; }
  Vec mask(Index n, Index block) const {
    return candidate_mask.rows ? candidate_mask[block].load(n) : splat(1);
  }
  // What token n reads of a part of the state.
  Vec before(const Matrix& first, const Matrix& all, Index n, Index block) const {
    return kept(n) * (n < rows ? first[block].load(n) : all[block].load(n - rows));
  }
};

inline Vec* gates_at(const Matrix& gates, Index n, Index block) {
  return as_vectors(gates.row(n)) + 4 * block;
}

// The product that each time step makes with the recurrent matrix.
template <bool BFLOAT16>
class Recurrent {
  using P = Products<BFLOAT16>;

 public:
  Recurrent(const Allocate& allocate, Operand matrix, Index rows)
      : matrix_(matrix), rows_(rows), squares_(P::depth_squares(matrix)), stride_(squares_ | 1),
        vectors_(ceil_div(matrix.breadth(), LANES)),
        packed_(as_vectors(allocate(panels() * squares_ * LANES * PANEL))),
        left_(as_vectors(allocate((2 * rows + SPARE_ROWS) * stride_))) {}

  Index panels() const { return ceil_div(vectors_, PANEL); }
  // One step's is read while the next one's is written.
  Vec* left(Index t, Index row) const { return left_ + (t % 2 * rows_ + row) * stride_; }
  void pack(Member& me) const { P::pack_right(me, matrix_, {0, vectors_}, {0, squares_}, packed_); }

  // `work(part, top, rows)` for each of `parts` of the columns, and each range of the batch.
  template <class Work>
  void share(Member& me, Index parts, Work work) const {
    const Index wanted = parts % me.team_size ? ceil_div(4 * me.team_size, parts) : 1;
    const Index ranges = std::max(ceil_div(rows_, P::BLOCK_ROWS), std::min(wanted, rows_ / 16));
    me.share(parts * ranges, [&](Index task) {
      const Index i = task % ranges, top = rows_ * i / ranges;
      work(task / ranges, top, rows_ * (i + 1) / ranges - top);
    });
  }

  void multiply(Index t, Index top, Index rows, Index panel, Vec* sums) const {
    const Index words = Words<BFLOAT16>::for_depth(matrix_.depth());
    for (Index first = 0; first < words; first += WORDS_AT_ONCE) {
      const Index count = std::min(WORDS_AT_ONCE, words - first);
      const Vec* right = packed_ + (panel * squares_ * LANES + first) * PANEL;
      const auto next = reinterpret_cast<std::uintptr_t>(right + count * PANEL);
      Strip strip{left(t, top) + first / LANES, stride_, right, count, {}, 0, first > 0, next};
      ::multiply<BFLOAT16>(strip.into(sums), rows, std::min(PANEL, vectors_ - panel * PANEL));
    }
  }

 private:
  static constexpr Index WORDS_AT_ONCE = 256;
  const Operand matrix_;
  const Index rows_, squares_, stride_, vectors_;
  Vec *const packed_, *const left_;
};

template <bool BFLOAT16>
class Forward {
  using P = Products<BFLOAT16>;
  static constexpr Index VALUES = P::VALUES;

 public:
  Forward(const Allocate& allocate, Index team_size, const Layer& layer, Matrix bias)
      : a_(layer), bias_(bias), products_(allocate, team_size),
        recurrent_(allocate, over_rows(layer.recurrent), layer.rows) {}

  void operator()(Member& me) const {
    const Index parts = ceil_div(a_.blocks(), VALUES);  // A part's units fill one vector of words.
    products_.multiply(me, over_columns(a_.x), over_rows(a_.kernel), a_.gates);
    recurrent_.pack(me);
    me.share(a_.rows, 8, [&](Index row) {
      auto h = [&](Index block) { return a_.before(a_.first_h, a_.h, row, block); };
      for (Index part = 0; part < parts; ++part)
        recurrent_.left(0, row)[part] = P::Word::of(h(VALUES * part), h(VALUES * part + 1));
    });
    for (Index t = 0; t < a_.time; ++t) {
      recurrent_.share(me, parts, [&](Index part, Index top, Index rows) {
        step(t, part, top, rows, products_.sums_of(me));
      });
    }
  }

 private:
  const Layer a_;
  const Matrix bias_;
  const P products_;
  const Recurrent<BFLOAT16> recurrent_;

  void step(Index t, Index part, Index top, Index rows, Vec* sums) const {
    const Index first = VALUES * part, blocks = std::min(VALUES, a_.blocks() - first);
    const Index start = t * a_.rows + top;
    for (Index n = start; n < start + rows; ++n)
      for (Index i = 0; i < 4 * blocks; ++i) __builtin_prefetch(gates_at(a_.gates, n, first) + i, 1, 2);
    for (Index i = 0; i < 4 * blocks / PANEL; ++i)
      recurrent_.multiply(t, top, rows, 4 * first / PANEL + i, sums + i * P::PANEL_SUMS);
    // Short loops, whose turns are independent, let the CPU work on several at once.
    for (Index v = 0; v < 4 * blocks; ++v) {
      const Vec bias = bias_[4 * first + v].load(0), *from = sums + v / PANEL * P::PANEL_SUMS + v % PANEL;
      for (Index r = 0; r < rows; ++r) {
        Vec& gate = gates_at(a_.gates, start + r, first)[v];
        const Vec z = gate + bias + from[r * PANEL];
        gate = v % 4 == CANDIDATE ? tanh_of(z) : sigmoid_of(z);
      }
    }
    for (Index r = 0, n = start; r < rows; ++r, ++n) {
      Vec h[2] = {};
      for (Index j = 0, block = first; j < blocks; ++j, ++block) {
        const Vec* gates = gates_at(a_.gates, n, block);
        const Vec i = gates[0], f = gates[1], g = gates[CANDIDATE], o = gates[3];
        const Vec c = f * a_.before(a_.first_c, a_.c, n, block) + i * g * a_.mask(n, block);
        h[j] = o * tanh_of(c);
        a_.c[block].store(n, c);
        a_.h[block].store(n, h[j]);
      }
      const float kept = a_.kept(n + a_.rows);
      recurrent_.left(t + 1, top + r)[part] = P::Word::of(kept * h[0], kept * h[1]);
    }
  }
};

struct Gradients {
  Matrix h;  // Given.
  Matrix z;  // As `Layer::gates`, whose memory it may take.
  Matrix x, kernel, recurrent, bias;
};

template <bool BFLOAT16>
class Backward {
  using P = Products<BFLOAT16>;
  static constexpr Index VALUES = P::VALUES;

 public:
  Backward(const Allocate& allocate, Index team_size, const Layer& layer, const Gradients& d)
      : a_(layer), d_(d), products_(allocate, team_size),
        recurrent_(allocate, over_columns(layer.recurrent), layer.rows),
        d_c_(as_vectors(allocate(layer.blocks() * layer.rows))),
        h_before_(padded(allocate, layer.h.rows, layer.units)) {}

  void operator()(Member& me) const {
    recurrent_.pack(me);
    for (Index t = a_.time - 1; t >= 0; --t) {
      recurrent_.share(me, recurrent_.panels(), [&](Index panel, Index top, Index rows) {
        step(t, panel, top, rows, products_.sums_of(me));
      });
    }
    sum_columns(me, d_.z, d_.bias);
    products_.multiply(me, over_rows(h_before_), over_rows(d_.z), d_.recurrent);
    products_.multiply(me, over_rows(a_.x), over_rows(d_.z), d_.kernel);
    products_.multiply(me, over_columns(d_.z), over_columns(a_.kernel), d_.x);
  }

 private:
  const Layer a_;
  const Gradients d_;
  const P products_;
  const Recurrent<BFLOAT16> recurrent_;
  Vec* const d_c_;
  const Matrix h_before_;

  void step(Index t, Index panel, Index top, Index rows, Vec* sums) const {
    const Index first = panel * PANEL, blocks = std::min(PANEL, a_.blocks() - first);
    const bool is_last = t == a_.time - 1;
    for (Index n = t * a_.rows + top; n < t * a_.rows + top + rows; ++n) {
      for (Index block = first; block < first + blocks; ++block) {
        for (Index gate = 0; gate < 4; ++gate) __builtin_prefetch(gates_at(a_.gates, n, block) + gate, 1, 2);
        d_.h[block].prefetch(n), h_before_[block].prefetch(n);
        if (t) a_.h[block].prefetch(n - a_.rows), a_.c[block].prefetch(n - a_.rows);
      }
    }
    if (!is_last) recurrent_.multiply(t + 1, top, rows, panel, sums);

    for (Index r = 0, n = t * a_.rows + top; r < rows; ++r, ++n) {
      for (Index j = 0, block = first; j < blocks; ++j, ++block) {
        const Vec* gates = gates_at(a_.gates, n, block);
        const Vec i = gates[0], f = gates[1], g = gates[CANDIDATE], o = gates[3];
        const Vec mask = a_.mask(n, block), squashed = tanh_of(a_.c[block].load(n));
        const float kept = a_.kept(n + a_.rows);
        Vec& carried = d_c_[block * a_.rows + top + r];
        const Vec dh = d_.h[block].load(n) + (is_last ? Vec{} : kept * sums[r * PANEL + j]);
        const Vec dc = dh * o * (1 - squashed * squashed) + (is_last ? Vec{} : kept * carried);
        carried = dc * f;
        const Vec dz[4] = {
            dc * mask * g * i * (1 - i),
            dc * a_.before(a_.first_c, a_.c, n, block) * f * (1 - f),
            dc * mask * i * (1 - g * g),
            dh * squashed * o * (1 - o),
        };
        for (Index gate = 0; gate < 4; ++gate) gates_at(d_.z, n, block)[gate] = dz[gate];
        for (Index gate = 0; gate < 4; gate += VALUES)
          recurrent_.left(t, top + r)[(4 * block + gate) / VALUES] = P::Word::of(dz[gate], dz[gate + VALUES - 1]);
        h_before_[block].store(n, a_.before(a_.first_h, a_.h, n, block));
      }
    }
  }
};
