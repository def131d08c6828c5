// The innermost loop of the runtime: a few rows against a few panels, for the including file's `Lanes`.
#pragma once

namespace constrain::kernels {
namespace {

constexpr Index kPerPanel = kPanel / kLanes;
constexpr Index kMostPanels = 4;

// As many panels as leave the totals in registers.
constexpr Index panels_for(Index rows, Index totals = kTileRows * Lanes::kPerTileRow) {
  return rows * 4 * kPerPanel <= totals ? 4 : rows * 2 * kPerPanel <= totals ? 2 : 1;
}

struct PanelTile {
  Rows in, out;
  Index terms;
  bool fresh;  // Whether the totals start at zero, or go on from `out`.
  Index panel_count = 0;
  const uint8_t* panels[kMostPanels] = {};
  Index term_bytes = 0;
  // What to prefetch: for each cache line that is read of a panel, the address moves on by `ahead_step`.
  const uint8_t* ahead[kMostPanels] = {};
  Index ahead_step = kCacheLine;
  // 4-bit only. Each block is summed from zero, and then added to the total times its scale.
  const float* scales[kMostPanels] = {};
  Index block = 0;
  const Lanes::Codebook* codebook = nullptr;
};

// What a tile can read besides floats: 4-bit weights, and their levels expanded to float32 beforehand.
struct Nibbles;
struct Levels;

template <Index Height, Index Panels, typename T>
class Accumulator {
 public:
  static CONSTRAIN_INLINE void run(const PanelTile& tile, Index first) {
    Vector totals[Height * kVectors];
    float* const out = tile.out.data + first * kPanel;
    const Index step = tile.out.step, length = kScaled ? tile.block : tile.terms;
    for (Index start = 0, block = 0; start < tile.terms; start += length, ++block) {
      CONSTRAIN_UNROLL
      for (Index i = 0; i < Height * kVectors; ++i) {
        totals[i] = kScaled || tile.fresh ? Lanes::all(0) : Lanes::load(at(out, step, i));
      }
      if constexpr (std::is_same_v<T, Nibbles>) {
        add_nibbles(tile, first, start, start + length, totals);
      } else {
        add_floats(tile, first, start, start + length, totals);
      }
      CONSTRAIN_UNROLL
      for (Index i = 0; i < Height * kVectors; ++i) {
        if constexpr (kScaled) {
          const float* scales = tile.scales[first + i % kVectors / kPerPanel] + block * kPanel;
          const Vector before = tile.fresh && !start ? Lanes::all(0) : Lanes::load(at(out, step, i));
          totals[i] = Lanes::fma(totals[i], Lanes::load(scales + i % kPerPanel * kLanes), before);
        }
        Lanes::store(at(out, step, i), totals[i]);
      }
    }
  }

 private:
  static constexpr Index kVectors = Panels * kPerPanel;
  static constexpr bool kScaled = std::is_same_v<T, Nibbles> || std::is_same_v<T, Levels>;
  using Stored = std::conditional_t<kScaled, float, T>;
  using Totals = Vector[Height * kVectors];

  static CONSTRAIN_INLINE float* at(float* out, Index step, Index i) {
    return out + i / kVectors * step + i % kVectors * kLanes;
  }

  static CONSTRAIN_INLINE void add_term(const PanelTile& tile, Index first, Index term, Totals& totals) {
    // Whichever side has fewer vectors stays in registers.
    constexpr bool kByRow = Height > kVectors;
    CONSTRAIN_UNROLL
    for (Index i = 0; i < Height * kVectors; ++i) {
      const Index row = kByRow ? i / kVectors : i % Height, vector = kByRow ? i % kVectors : i / Height;
      const uint8_t* line = tile.panels[first + vector / kPerPanel] +
                            term * (kScaled ? kPanel * Index{sizeof(float)} : tile.term_bytes);
      const Vector weights = Lanes::load(reinterpret_cast<const Stored*>(line) + vector % kPerPanel * kLanes);
      Vector& total = totals[row * kVectors + vector];
      total = Lanes::fma(Lanes::all(tile.in[row][term]), weights, total);
    }
  }

  static CONSTRAIN_INLINE void add_floats(const PanelTile& tile, Index first, Index term, Index end,
                                          Totals& totals) {
    constexpr Index kPerLine = kCacheLine / (kPanel * Index{sizeof(Stored)}), kAtOnce = 4;
    // Expanded levels are in the cache, and a line of the nibbles that come next lasts for eight terms.
    constexpr Index kPerFetch = kScaled ? kAtOnce : kPerLine;
    for (Index ahead = term / kPerFetch * tile.ahead_step; term + kAtOnce <= end; term += kAtOnce) {
      CONSTRAIN_UNROLL
      for (Index i = 0; i < kAtOnce; ++i) {
        if (i % kPerFetch == 0) {
          CONSTRAIN_UNROLL
          for (Index panel = 0; panel < Panels; ++panel) prefetch(tile.ahead[first + panel], ahead);
          ahead += tile.ahead_step;
        }
        add_term(tile, first, term + i, totals);
      }
    }
    for (; !kScaled && term < end; ++term) add_term(tile, first, term, totals);
  }

  static CONSTRAIN_INLINE void add_nibbles(const PanelTile& tile, Index first, Index term, Index end,
                                           Totals& totals) {
    static_assert(Height == 1);
    const Lanes::Codebook codebook = *tile.codebook;
    for (; term < end; term += 8) {
      const Index offset = term * (kCacheLine / 8);
      CONSTRAIN_UNROLL
      for (Index panel = 0; panel < Panels; ++panel) prefetch(tile.ahead[first + panel], offset);
      CONSTRAIN_UNROLL
      for (Index i = 0; i < 2 * kVectors; ++i) {
        const Index half = i / kVectors, vector = i % kVectors;
        Vector levels[4];
        codebook.decode(tile.panels[first + vector / kPerPanel] + offset, vector % kPerPanel, half, levels);
        CONSTRAIN_UNROLL
        for (Index j = 0; j < 4; ++j) {
          const Vector in = Lanes::all(tile.in.data[term + 4 * half + j]);
          totals[vector] = Lanes::fma(in, levels[j], totals[vector]);
        }
      }
    }
  }
};

template <typename T, Index Height = std::is_same_v<T, Nibbles> ? 1 : kTileRows>
void accumulate(const PanelTile& tile, Index rows) {
  if constexpr (Height > 1) {
    if (rows < Height) return accumulate<T, Height - 1>(tile, rows);
  }
  // Decoding nibbles takes half of the registers, and long enough to hide the wait for a second total.
  constexpr Index kPanels = std::is_same_v<T, Nibbles> ? (kPerPanel == 1 ? 4 : 1) : panels_for(Height);
  Index panel = 0;
  for (; panel + kPanels <= tile.panel_count; panel += kPanels)
    Accumulator<Height, kPanels, T>::run(tile, panel);
  if constexpr (kPanels > 1) {
    for (; panel < tile.panel_count; ++panel) Accumulator<Height, 1, T>::run(tile, panel);
  }
}

}  // namespace
}  // namespace constrain::kernels
