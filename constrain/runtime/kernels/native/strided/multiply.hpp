// The matrix product, for the `Lanes` that the including file has defined.
//
// A vector holds the running totals of neighbouring sums. A linear layer keeps each sum's factors in a line,
// so squares of them are transposed on the way in: into registers for a few rows, or into a small panel.
#pragma once

namespace constrain::kernels {
namespace {

using Vector = Lanes::Vector;
constexpr Index kLanes = Lanes::kCount;
constexpr Index kTileRows = 6;
constexpr Index kPanelSums = Lanes::kPerTileRow * kLanes;
// A panel, and a block's inputs and totals, fit a core's own caches.
constexpr Index kPanelTerms = 384;
constexpr Index kBlockRows = 44 * kTileRows;
constexpr Index kBlockSums = 256;
constexpr Index kStripSums = 16;
constexpr Index kCacheLine = 64;

// Vector i gets term i of each of kLanes lines.
template <typename T>
CONSTRAIN_INLINE void load_square(const T* lines, Index step, Vector (&terms)[kLanes]) {
  CONSTRAIN_UNROLL
  for (Index line = 0; line < kLanes; ++line) terms[line] = Lanes::load(lines + line * step);
  Lanes::transpose(terms);
}

CONSTRAIN_INLINE void prefetch(const void* base, Index bytes) {
  Lanes::prefetch(reinterpret_cast<const char*>(moved(base, bytes)));
}

// Adds `Count` terms to one vector of totals in each row. A total that rests in `out` keeps its bits.
template <Index Count>
CONSTRAIN_INLINE void add_to_rows(const Product& product, Index sum, Index term,
                                  const Vector (&factors)[Count]) {
  for (Index row = 0; row < product.rows; ++row) {
    const float* in = product.in + row * product.in_step + term;
    float* out = product.out + row * product.out_step + sum;
    Vector total = term == 0 ? Lanes::all(0) : Lanes::load(out);
    CONSTRAIN_UNROLL
    for (Index i = 0; i < Count; ++i) total = Lanes::fma(Lanes::all(in[i]), factors[i], total);
    Lanes::store(out, total);
  }
}

// Decoding: each factor goes from memory through the registers once. Takes whole strips and squares.
template <typename T>
void stream_by_sum(const Product product) {
  constexpr Index kSize = sizeof(T), kAhead = 4 * kCacheLine / kSize;
  const Index step = product.factors.sum_step, terms = product.factors.terms;
  for (Index first = 0; first < product.factors.sums; first += kStripSums) {
    const T* strip = static_cast<const T*>(product.factors.data) + first * step;
    for (Index term = 0; term < terms; term += kLanes) {
      if (term * kSize % kCacheLine == 0) {
        const Index ahead = term + kAhead < terms ? term + kAhead : term + kAhead - terms + kStripSums * step;
        for (Index line = 0; line < kStripSums; ++line) prefetch(strip, (line * step + ahead) * kSize);
      }
      for (Index sum = 0; sum < kStripSums; sum += kLanes) {
        Vector square[kLanes];
        load_square(strip + sum * step + term, step, square);
        add_to_rows(product, first + sum, term, square);
      }
    }
  }
}

// The same for factors that lie term by term, as values and GPT-2's weights do.
template <typename T, Index Count>
void stream_by_term(const Product product, Index first, Index end) {
  const Index step = product.factors.term_step;
  for (Index term = first; term < end; term += Count) {
    const T* lines = static_cast<const T*>(product.factors.data) + term * step;
    for (Index sum = 0; sum < product.factors.sums; sum += kLanes) {
      Vector factors[Count];
      CONSTRAIN_UNROLL
      for (Index i = 0; i < Count; ++i) {
        prefetch(lines, ((Count + i) * step + sum) * Index{sizeof(T)});
        factors[i] = Lanes::load(lines + i * step + sum);
      }
      add_to_rows(product, sum, term, factors);
    }
  }
}

// Does as many of the sums as can be streamed, and returns their number.
template <typename T>
Index stream(const Product& product) {
  constexpr Index kTermsAtOnce = 8;
  const Factors& factors = product.factors;
  const Product strips = product.part(0, product.rows, 0, factors.sums / kStripSums * kStripSums);
  if (factors.term_step == 1 && factors.terms % kLanes == 0) {
    stream_by_sum<T>(strips);
  } else if (factors.sum_step == 1) {
    const Index whole = factors.terms / kTermsAtOnce * kTermsAtOnce;
    stream_by_term<T, kTermsAtOnce>(strips, 0, whole);
    stream_by_term<T, 1>(strips, whole, factors.terms);
  } else {
    return 0;
  }
  return strips.factors.sums;
}

// Up to kPanelTerms terms of up to kPanelSums sums.
Factors panel_at(const Factors& factors, Index sum, Index term) {
  Factors panel = factors.moved(sum * factors.sum_step + term * factors.term_step);
  panel.sums = std::min(kPanelSums, factors.sums - sum);
  panel.terms = std::min(kPanelTerms, factors.terms - term);
  return panel;
}

// Copies factors as float32, term by term, with zeros for the sums that are missing.
template <typename T>
void pack(const Factors factors, float* panel) {
  const T* data = static_cast<const T*>(factors.data);
  if (factors.sum_step == 1 && factors.sums == kPanelSums) {
    for (Index term = 0; term < factors.terms; ++term) {
      for (Index sum = 0; sum < kPanelSums; sum += kLanes) {
        Lanes::store(panel + term * kPanelSums + sum, Lanes::load(data + term * factors.term_step + sum));
      }
    }
    return;
  }
  for (Index sum = 0; sum < kPanelSums; sum += kLanes) {
    for (Index term = 0; term < factors.terms; term += kLanes) {
      const Index sums = std::min(kLanes, factors.sums - sum), terms = std::min(kLanes, factors.terms - term);
      const Index corner = sum * factors.sum_step + term * factors.term_step;
      Vector square[kLanes];
      if (sums == kLanes && terms == kLanes && factors.term_step == 1) {
        load_square(data + corner, factors.sum_step, square);
      } else if (sums == kLanes && terms == kLanes && factors.sum_step == 1) {
        for (Index i = 0; i < kLanes; ++i) square[i] = Lanes::load(data + corner + i * factors.term_step);
      } else {
        T edge[kLanes][kLanes] = {};
        for (Index j = 0; j < sums; ++j) {
          for (Index i = 0; i < terms; ++i) {
            edge[i][j] = unaligned(data + corner + j * factors.sum_step + i * factors.term_step);
          }
        }
        for (Index i = 0; i < kLanes; ++i) square[i] = Lanes::load(edge[i]);
      }
      for (Index i = 0; i < kLanes; ++i) Lanes::store(panel + (term + i) * kPanelSums + sum, square[i]);
    }
  }
}

// Walks over the cache lines of the next panel, so that it arrives while this one is being multiplied.
class Lookahead {
 public:
  Lookahead(const Factors& next, Index size) : data_(next.data) {
    const bool by_sum = next.term_step == 1;
    step_ = (by_sum ? next.sum_step : next.term_step) * size;
    length_ = (by_sum ? next.terms : next.sums) * size;
    left_ = (by_sum ? next.sums : next.terms) * divide_up(length_, kCacheLine);
  }
  CONSTRAIN_INLINE void advance() {
    if (left_ == 0) return;
    --left_;
    prefetch(data_, start_ + offset_);
    if ((offset_ += kCacheLine) >= length_) offset_ = 0, start_ += step_;
  }

 private:
  const void* data_;
  Index step_, length_, left_, start_ = 0, offset_ = 0;
};

// Some rows against one panel.
struct Tile {
  const float* in;
  Index in_step;
  const float* panel;
  Index terms;
  float* out;
  Index out_step;
  bool fresh;

  float* totals(Index vector) const {
    return out + vector / Lanes::kPerTileRow * out_step + vector % Lanes::kPerTileRow * kLanes;
  }
};

template <Index Rows>
void add_terms(const Tile tile, Lookahead& lookahead) {
  constexpr Index kVectors = Lanes::kPerTileRow, kBetweenFetches = 4;
  Vector totals[Rows * kVectors];
  CONSTRAIN_UNROLL
  for (Index i = 0; i < Rows * kVectors; ++i) {
    totals[i] = tile.fresh ? Lanes::all(0) : Lanes::load(tile.totals(i));
  }
  for (Index term = 0; term < tile.terms; ++term) {
    if (term % kBetweenFetches == 0) lookahead.advance();
    Vector factors[kVectors];
    CONSTRAIN_UNROLL
    for (Index i = 0; i < kVectors; ++i) {
      factors[i] = Lanes::load(tile.panel + term * kPanelSums + i * kLanes);
    }
    CONSTRAIN_UNROLL
    for (Index i = 0; i < Rows * kVectors; ++i) {
      const Vector in = Lanes::all(tile.in[i / kVectors * tile.in_step + term]);
      totals[i] = Lanes::fma(in, factors[i % kVectors], totals[i]);
    }
  }
  CONSTRAIN_UNROLL
  for (Index i = 0; i < Rows * kVectors; ++i) Lanes::store(tile.totals(i), totals[i]);
}

template <Index Rows = kTileRows>
void add_terms_to_rows(const Tile& tile, Index rows, Lookahead& lookahead) {
  if (rows == Rows) return add_terms<Rows>(tile, lookahead);
  if constexpr (Rows > 1) add_terms_to_rows<Rows - 1>(tile, rows, lookahead);
}

// The last panel may have fewer sums than a tile writes.
void add_terms_at_edge(Tile tile, Index rows, Index sums, Lookahead& lookahead) {
  float wide[kTileRows][kPanelSums] = {};
  float* const out = tile.out;
  const Index step = tile.out_step;
  for (Index row = 0; row < rows && !tile.fresh; ++row) std::copy_n(out + row * step, sums, wide[row]);
  tile.out = &wide[0][0], tile.out_step = kPanelSums;
  add_terms_to_rows(tile, rows, lookahead);
  for (Index row = 0; row < rows; ++row) std::copy_n(wide[row], sums, out + row * step);
}

template <typename T>
void multiply_block(const Product& block) {
  alignas(kCacheLine) float panel[kPanelTerms * kPanelSums];
  const Factors& all = block.factors;
  for (Index term = 0; term < all.terms; term += kPanelTerms) {
    for (Index sum = 0; sum < all.sums; sum += kPanelSums) {
      const Factors factors = panel_at(all, sum, term);
      pack<T>(factors, panel);
      Lookahead lookahead(sum + kPanelSums < all.sums      ? panel_at(all, sum + kPanelSums, term)
                          : term + kPanelTerms < all.terms ? panel_at(all, 0, term + kPanelTerms)
                                                           : Factors{},
                          sizeof(T));
      for (Index row = 0; row < block.rows; row += kTileRows) {
        const Index rows = std::min(kTileRows, block.rows - row);
        const Tile tile{block.in + row * block.in_step + term,  block.in_step,  panel,    factors.terms,
                        block.out + row * block.out_step + sum, block.out_step, term == 0};
        if (factors.sums == kPanelSums) {
          add_terms_to_rows(tile, rows, lookahead);
        } else {
          add_terms_at_edge(tile, rows, factors.sums, lookahead);
        }
      }
    }
  }
}

template <typename T>
void multiply_elements(const Product& product) {
  const Factors& factors = product.factors;
  const Index streamed = product.rows <= kStreamedRows ? stream<T>(product) : 0;
  for (Index row = 0; row < product.rows; row += kBlockRows) {
    const Index rows = std::min(kBlockRows, product.rows - row);
    for (Index sum = streamed; sum < factors.sums; sum += kBlockSums) {
      multiply_block<T>(product.part(row, rows, sum, std::min(kBlockSums, factors.sums - sum)));
    }
  }
}

void multiply(const Product& product) {
  switch (product.factors.element) {
    case Element::kFloat32:
      return multiply_elements<float>(product);
    case Element::kFloat16:
      return multiply_elements<Float16>(product);
    case Element::kBFloat16:
      return multiply_elements<BFloat16>(product);
  }
}

}  // namespace
}  // namespace constrain::kernels
