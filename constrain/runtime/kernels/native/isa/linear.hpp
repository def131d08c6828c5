// Linear layers on packed weights, for the including file's `Lanes`.
//
// With a few rows the weights stream from memory through the registers once. With more, the work is cut into
// blocks that stay in a core's caches. Both add the same terms in the same order.
#pragma once

namespace constrain::kernels {
namespace {

constexpr Index kBlockTerms = 4 * kLargestBlock;
constexpr Index kTallestBlock = 32 * kTileRows;
// How far ahead of a stream of weights the prefetches run.
constexpr Index kStreamAhead = 1024;

// The rows of tile `index`, where `rows` are shared as evenly as can be among `count` tiles.
constexpr Index tile_start(Index rows, Index count, Index index) { return rows * index / count; }

PanelTile tile_at(const LinearTask& task, Index panel, Index most_panels, Index term, Index terms) {
  const Matrix& matrix = task.matrix;
  PanelTile tile{task.in.from(0, term), task.out.from(0, panel * kPanel), terms, term == 0};
  tile.panel_count = std::min(most_panels, task.end_panel - panel);
  tile.term_bytes = matrix.panel_bytes / matrix.inputs;
  tile.block = matrix.block;
  for (Index i = 0; i < tile.panel_count; ++i) {
    tile.panels[i] = matrix.panel(panel + i) + term * tile.term_bytes;
    tile.ahead[i] = moved(tile.panels[i], kStreamAhead);
    if (matrix.format == Format::kFourBit) {
      tile.scales[i] = matrix.scales + ((panel + i) * matrix.inputs + term) / matrix.block * kPanel;
    }
  }
  return tile;
}

template <typename T>
void stream_weights(const LinearTask& task, const Lanes::Codebook* codebook = nullptr) {
  for (Index panel = task.first_panel; panel < task.end_panel; panel += kMostPanels) {
    PanelTile tile = tile_at(task, panel, kMostPanels, 0, task.matrix.inputs);
    tile.codebook = codebook;
    accumulate<T>(tile, task.rows);
  }
}

// Decodes a tile's nibbles into `levels`, and makes the tile read those.
void expand(PanelTile& tile, const Lanes::Codebook& codebook, float* levels) {
  for (Index panel = 0; panel < tile.panel_count; ++panel, levels += kBlockTerms * kPanel) {
    for (Index term = 0; term < tile.terms; term += 8) {
      CONSTRAIN_UNROLL
      for (Index i = 0; i < 2 * kPerPanel; ++i) {
        const Index half = i % 2, vector = i / 2;
        Vector decoded[4];
        codebook.decode(tile.panels[panel] + term * tile.term_bytes, vector, half, decoded);
        CONSTRAIN_UNROLL
        for (Index j = 0; j < 4; ++j) {
          Lanes::store(levels + (term + 4 * half + j) * kPanel + vector * kLanes, decoded[j]);
        }
      }
    }
    tile.panels[panel] = reinterpret_cast<const uint8_t*>(levels);
  }
}

template <typename T>
void multiply_blocks(const LinearTask& task, const Lanes::Codebook* codebook = nullptr) {
  constexpr bool kExpands = std::is_same_v<T, Levels>;
  alignas(kCacheLine) float levels[kExpands ? kMostPanels * kBlockTerms * kPanel : 1];
  const Matrix& matrix = task.matrix;
  const Index strip = panels_for(std::min(task.rows, kTileRows)),
              blocks = divide_up(task.rows, kTallestBlock);
  for (Index block = 0; block < blocks; ++block) {
    const Index top = tile_start(task.rows, blocks, block),
                rows = tile_start(task.rows, blocks, block + 1) - top;
    const Index tiles = divide_up(rows, kTileRows);
    for (Index term = 0; term < matrix.inputs; term += kBlockTerms) {
      for (Index panel = task.first_panel; panel < task.end_panel; panel += strip) {
        PanelTile tile = tile_at(task, panel, strip, term, std::min(kBlockTerms, matrix.inputs - term));
        // The tiles of this strip share the prefetching of the next.
        const Index to_next =
            panel + strip < task.end_panel
                ? strip * matrix.panel_bytes
                : (task.first_panel - panel) * matrix.panel_bytes + kBlockTerms * tile.term_bytes;
        for (Index i = 0; i < tile.panel_count; ++i) tile.ahead[i] = moved(tile.panels[i], to_next);
        const Index share = divide_up(tile.terms * tile.term_bytes, tiles);
        tile.ahead_step = divide_up(kExpands ? kCacheLine / 2 : kCacheLine, tiles);
        if constexpr (kExpands) expand(tile, *codebook, levels);
        const Rows in = tile.in.from(top), out = tile.out.from(top);
        for (Index index = 0; index < tiles; ++index) {
          const Index row = tile_start(rows, tiles, index);
          tile.in = in.from(row), tile.out = out.from(row);
          accumulate<T>(tile, tile_start(rows, tiles, index + 1) - row);
          for (Index i = 0; i < tile.panel_count; ++i) tile.ahead[i] = moved(tile.ahead[i], share);
        }
      }
    }
  }
}

template <typename T>
void multiply_floats(const LinearTask& task) {
  task.rows <= kTileRows ? stream_weights<T>(task) : multiply_blocks<T>(task);
}

void add_bias_and_round(const LinearTask& task) {
  const Index first = task.first_panel * kPanel, count = task.end_panel * kPanel - first;
  for (Index row = 0; row < task.rows; ++row) {
    float* out = task.out[row] + first;
    if (const float* bias = task.matrix.bias) {
      for (Index i = 0; i < count; ++i) out[i] += bias[first + i];
    }
    round_row(out, count, task.element);
  }
}

void float_linear(const LinearTask& task) {
  if (task.matrix.format == Format::kFourBit) {
    const Lanes::Codebook codebook(task.matrix.code);
    task.rows == 1 ? stream_weights<Nibbles>(task, &codebook) : multiply_blocks<Levels>(task, &codebook);
  } else if (task.matrix.format == Format::kFloat32) {
    multiply_floats<float>(task);
  } else if (task.matrix.format == Format::kFloat16) {
    multiply_floats<Float16>(task);
  } else {
    multiply_floats<BFloat16>(task);
  }
  add_bias_and_round(task);
}

// Turns a panel's integer sums for one row into floats, and adds the row's outliers in order.
CONSTRAIN_INLINE void finish_int8(const LinearTask& task, Index row, Index panel,
                                  const Lanes::Integers* sums) {
  const Matrix& matrix = task.matrix;
  QuantizedRow& quantized = QuantizedRow::at(task.quantized[row]);
  Vector totals[kPerPanel];
  CONSTRAIN_UNROLL
  for (Index i = 0; i < kPerPanel; ++i) {
    totals[i] = Lanes::multiply(Lanes::dot_result(sums[i], quantized.sum), Lanes::all(quantized.step));
  }
  for (Index outlier = 0; outlier < quantized.outlier_count; ++outlier) {
    const Index term = quantized.outliers(matrix.inputs)[outlier];
    CONSTRAIN_UNROLL
    for (Index i = 0; i < kPerPanel; ++i) {
      const auto quads = Lanes::load_quads(matrix.panel(panel) + term / 4 * kCacheLine + i * kLanes * 4);
      totals[i] = Lanes::fma(Lanes::all(task.in[row][term]), Lanes::byte_of(quads, term % 4), totals[i]);
    }
  }
  CONSTRAIN_UNROLL
  for (Index i = 0; i < kPerPanel; ++i) {
    const Index output = panel * kPanel + i * kLanes;
    Lanes::store(task.out[row] + output, Lanes::multiply(totals[i], Lanes::load(matrix.scales + output)));
  }
}

// Integer sums do not round, so each instruction set may take them in its own way.
template <Index Height, Index Panels>
void int8_tile(const LinearTask& task, Index row, Index panel, Index ahead, Index ahead_step) {
  constexpr Index kVectors = Panels * kPerPanel;
  const Index panel_bytes = task.matrix.panel_bytes, row_bytes = task.quantized.step * Index{sizeof(float)};
  const uint8_t* weights = task.matrix.panel(panel);
  const int8_t* values = QuantizedRow::at(task.quantized[row]).values();
  Lanes::Integers sums[Height * kVectors] = {};
  for (Index line = 0; line < panel_bytes / kCacheLine; ++line, ahead += ahead_step) {
    CONSTRAIN_UNROLL
    for (Index i = 0; i < Panels; ++i) prefetch(weights, i * panel_bytes + ahead);
    CONSTRAIN_UNROLL
    for (Index i = 0; i < Height * kVectors; ++i) {
      const Index vector = i % kVectors;
      const uint8_t* quads = weights + vector / kPerPanel * panel_bytes + line * kCacheLine;
      const auto four =
          unaligned(reinterpret_cast<const int32_t*>(values + i / kVectors * row_bytes + 4 * line));
      sums[i] = Lanes::dot(sums[i], four, Lanes::load_quads(quads + vector % kPerPanel * kLanes * 4));
    }
  }
  // The copy lets the compiler keep the running sums in registers.
  Lanes::Integers finished[Height * kVectors];
  CONSTRAIN_UNROLL
  for (Index i = 0; i < Height * kVectors; ++i) finished[i] = sums[i];
  for (Index i = 0; i < Height * Panels; ++i) {
    finish_int8(task, row + i / Panels, panel + i % Panels, finished + i * kPerPanel);
  }
}

constexpr Index kInt8Rows = 4;

template <Index Height = kInt8Rows>
void int8_strip(const LinearTask& task, Index row, Index rows, Index panel, Index end, Index ahead,
                Index step) {
  if constexpr (Height > 1) {
    if (rows < Height) return int8_strip<Height - 1>(task, row, rows, panel, end, ahead, step);
  }
  constexpr Index kPanels = panels_for(Height, kInt8Rows * Lanes::kPerTileRow);
  for (; panel + kPanels <= end; panel += kPanels) int8_tile<Height, kPanels>(task, row, panel, ahead, step);
  for (; panel < end; ++panel) int8_tile<Height, 1>(task, row, panel, ahead, step);
}

void int8_linear(const LinearTask& task) {
  constexpr Index kBlockBytes = 1 << 18;
  const Index panel_bytes = task.matrix.panel_bytes;
  const Index strip = panels_for(std::min(task.rows, kInt8Rows), kInt8Rows * Lanes::kPerTileRow);
  const Index blocks = divide_up(task.rows, std::max(kBlockBytes / task.matrix.inputs, 8 * kInt8Rows));
  for (Index block = 0; block < blocks; ++block) {
    const Index top = tile_start(task.rows, blocks, block),
                rows = tile_start(task.rows, blocks, block + 1) - top;
    const Index tiles = divide_up(rows, kInt8Rows);
    for (Index panel = task.first_panel; panel < task.end_panel; panel += strip) {
      for (Index index = 0; index < tiles; ++index) {
        const Index row = index * kInt8Rows;
        const Index ahead = tiles == 1 ? kStreamAhead : strip * panel_bytes + panel_bytes * index / tiles;
        int8_strip(task, top + row, rows - row, panel, std::min(panel + strip, task.end_panel), ahead,
                   divide_up(kCacheLine, tiles));
      }
    }
  }
  add_bias_and_round(task);
}

}  // namespace
}  // namespace constrain::kernels
