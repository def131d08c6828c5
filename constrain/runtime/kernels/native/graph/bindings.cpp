// The bindings of the graph. Arrays and indices are checked here, so the operations can trust them.
#include "bindings.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "graph.hpp"

using namespace constrain::kernels;
using namespace nb::literals;

namespace {

template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Floats = Array<const float>;
using Indices = Array<const int64_t>;
using Page = Array<uint8_t>;

template <typename T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

template <typename Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), name.c_str(), "be a known name");
  return static_cast<Enum>(found - names.begin());
}

// A matrix that keeps its arrays alive.
struct OwnedMatrix {
  OwnedMatrix(const std::string& format_name, Index outputs, Index inputs, Array<const uint8_t> data_,
              Floats bias_, Floats scales_, Floats code_, Index block, float threshold)
      : data(data_), bias(bias_), scales(scales_), code(code_) {
    const auto format = named<Format>(format_name, {"float32", "float16", "bfloat16", "int8", "4bit"});
    constexpr Index kBits[] = {32, 16, 16, 8, 4};
    const Index panel_bytes = inputs * kPanel * kBits[static_cast<int>(format)] / 8,
                padded = round_up(outputs, kPanel);
    const auto has = [](const auto& array, Index size) {
      return array.is_valid() && static_cast<Index>(array.size()) == size;
    };
    require(outputs > 0 && inputs > 0 && inputs % 8 == 0, "inputs", "be a multiple of 8");
    require(has(data, padded / kPanel * panel_bytes), "data", "hold whole panels");
    require(!bias.is_valid() || has(bias, padded), "bias", "have a number for each output");
    if (format == Format::kInt8) require(has(scales, padded), "scales", "have a number for each output");
    if (format == Format::kFourBit) {
      require(block >= 8 && kLargestBlock % block == 0 && inputs % block == 0, "block",
              "divide 64 and the inputs");
      require(has(scales, padded * inputs / block) && has(code, 16), "scales and code", "fit the weights");
    }
    const auto address = [](const Floats& array) { return array.is_valid() ? array.data() : nullptr; };
    matrix = {format,        outputs,         inputs,        data.data(), panel_bytes,
              address(bias), address(scales), address(code), block,       threshold};
  }

  Array<const uint8_t> data;
  Floats bias, scales, code;
  Matrix matrix;
};

// A graph that keeps its arrays alive.
struct OwnedGraph : Graph {
  using Graph::Graph;

  std::span<const float> keep(const Floats& array) { return span_of(vectors.emplace_back(array)); }
  const Matrix& keep(const OwnedMatrix& matrix) { return matrices.emplace_back(matrix).matrix; }

  std::vector<Floats> vectors;
  std::vector<OwnedMatrix> matrices;
};

// Looking at an array takes long enough that a pass should not do it for each page.
struct OwnedPage {
  Page bytes;
};

void check_batch(const Graph& graph, const Batch& batch) {
  const size_t count = batch.ids.size();
  require(count > 0 && batch.positions.size() == count && batch.tables.size() == count,
          "ids, positions and tables", "have one length, above zero");
  for (size_t i = 0; i < count; ++i) {
    require(0 <= batch.ids[i] && batch.ids[i] < graph.id_count(), "an id", "have an embedding");
    require(batch.positions[i] >= 0 && batch.tables[i] >= 0 &&
                batch.positions[i] / kPanel < std::ssize(batch.pages) - batch.tables[i],
            "a token", "have a page");
  }
  for (const int64_t token : batch.wanted)
    require(0 <= token && token < std::ssize(batch.ids), "wanted", "be tokens");
  for (const PageCopy& copy : batch.copies)
    require(0 <= copy.count && copy.count <= kPanel, "a copy", "fit a page");
}

void run(OwnedGraph& graph, const Indices& ids, const Indices& positions, const Indices& tables,
         const std::vector<const OwnedPage*>& pages,
         const std::vector<std::tuple<const OwnedPage*, const OwnedPage*, Index>>& copies,
         const Indices& wanted, const Array<float>& out, Index threads) {
  const auto address = [&](const OwnedPage* page) {
    require(page && static_cast<Index>(page->bytes.size()) == graph.page_bytes(), "a page",
            "have the graph's size");
    return page->bytes.data();
  };
  Batch batch{span_of(ids), span_of(positions), span_of(tables), {}, {}, span_of(wanted)};
  for (const OwnedPage* page : pages) batch.pages.push_back(address(page));
  for (const auto& [source, target, count] : copies)
    batch.copies.push_back({address(source), address(target), count});
  check_batch(graph, batch);
  const Index step = round_up(graph.result_width(), kPanel);
  require(static_cast<Index>(out.size()) == graph.result_rows(batch) * step, "out",
          "have whole panels for each row");
  require(threads > 0, "threads", "be positive");
  const nb::gil_scoped_release released;
  graph.run(batch, {out.data(), step}, threads);
}

}  // namespace

void constrain::kernels::bind_graph(nb::module_& module) {
  nb::class_<OwnedMatrix>(module, "Matrix")
      .def(nb::init<const std::string&, Index, Index, Array<const uint8_t>, Floats, Floats, Floats, Index,
                    float>(),
           "format"_a, "outputs"_a, "inputs"_a, "data"_a, "bias"_a = nb::none(), "scales"_a = nb::none(),
           "code"_a = nb::none(), "block"_a = 0, "threshold"_a = 0.f);
  nb::class_<OwnedPage>(module, "Page").def(nb::init<Page>(), "bytes"_a.noconvert());
  nb::class_<OwnedGraph>(module, "Graph")
      .def("__init__",
           [](OwnedGraph* self, const char* instructions, uintptr_t parallel_for, const std::string& element,
              Index layers, Index key_heads, Index head_size) {
             require(layers > 0 && key_heads > 0 && head_size > 0, "the sizes", "be positive");
             new (self) OwnedGraph(executor_for(instructions, parallel_for),
                                   named<Element>(element, {"float32", "float16", "bfloat16"}), layers,
                                   key_heads, head_size);
           })
      .def("embed", [](OwnedGraph& self, const OwnedMatrix& table,
                       float scale) { return self.embed(self.keep(table), scale); })
      .def("rms_norm", [](OwnedGraph& self, Value x, const Floats& weight,
                          float epsilon) { return self.rms_norm(x, self.keep(weight), epsilon); })
      .def("linear",
           [](OwnedGraph& self, Value x, const std::vector<OwnedMatrix>& owned) {
             std::vector<Matrix> matrices;
             for (const OwnedMatrix& each : owned) matrices.push_back(self.keep(each));
             return self.linear(x, matrices);
           })
      .def("angles", [](OwnedGraph& self, const Floats& frequencies,
                        float scale) { return self.angles(self.keep(frequencies), scale); })
      .def("rotate", &Graph::rotate)
      .def("attend",
           [](OwnedGraph& self, Value query, Value key, Value value, Index layer, Index window, float scale,
              float cap) { return self.attend(query, key, value, {layer, window, {scale, cap}}); })
      .def("activate",
           [](OwnedGraph& self, Value gate, Value up, const std::string& activation) {
             return self.activate(gate, up, named<Activation>(activation, {"silu", "gelu_tanh"}));
           })
      .def("add", &Graph::add)
      .def("soft_cap", &Graph::soft_cap)
      .def("take_wanted", &Graph::take_wanted)
      .def("run", &run, "ids"_a, "positions"_a, "tables"_a, "pages"_a, "copies"_a, "wanted"_a,
           "out"_a.noconvert(), "threads"_a);
}
