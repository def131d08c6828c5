// The bindings for `exact(model)`. Tensors come as DLPack capsules and are checked here, so the kernels can
// trust them.
#include "bindings.hpp"

using namespace constrain::kernels;
using namespace nb::literals;

namespace {

using Input = nb::ndarray<nb::ro, nb::device::cpu>;
using Output = nb::ndarray<nb::device::cpu>;

template <typename Array>
Index extent(const Array& array, size_t dimension) {
  return static_cast<Index>(array.shape(dimension));
}

template <typename Array>
void require_shape(const Array& array, const char* name, std::initializer_list<Index> shape) {
  require(array.ndim() == shape.size() && std::equal(shape.begin(), shape.end(), array.shape_ptr()), name,
          "have a shape that fits the other arguments");
}

template <typename Array>
Element element_of(const Array& array, const char* name) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) {
    return array.dtype() == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  require(is(Code::Float, 32) || is(Code::Float, 16) || is(Code::Bfloat, 16), name,
          "be of float32, float16 or bfloat16");
  require(array.size() > 0, name, "not be empty");
  return is(Code::Float, 32)   ? Element::kFloat32
         : is(Code::Float, 16) ? Element::kFloat16
                               : Element::kBFloat16;
}

// Float32 whose last `dense` dimensions lie in one piece.
template <typename Array>
auto* floats(const Array& array, const char* name, size_t dense) {
  require(element_of(array, name) == Element::kFloat32, name, "be of float32");
  require(reinterpret_cast<uintptr_t>(array.data()) % array.itemsize() == 0, name, "be aligned");
  require(array.ndim() >= std::max<size_t>(dense, 1), name, "have more dimensions");
  Index expected = 1;
  for (size_t dimension = array.ndim(); dimension-- > array.ndim() - dense;) {
    require(extent(array, dimension) == 1 || array.stride(dimension) == expected, name, "be contiguous");
    expected *= extent(array, dimension);
  }
  return static_cast<std::conditional_t<std::is_same_v<Array, Input>, const float, float>*>(array.data());
}

template <typename Array>
Index last_extent(const Array& array) {
  return extent(array, array.ndim() - 1);
}

template <typename Array>
Index row_count(const Array& array) {
  return static_cast<Index>(array.size()) / last_extent(array);
}

// A dimension of one is broadcast.
Strided<const float> strided(const Input& array, const char* name) {
  const auto step = [&](size_t dimension) {
    return extent(array, dimension) == 1 ? 0 : array.stride(dimension);
  };
  return {floats(array, name, 1), {step(0), step(1), step(2)}};
}

Heads heads_of(const Input& array, const char* name) {
  const Factors first{array.data(),     element_of(array, name), extent(array, 2),
                      extent(array, 3), array.stride(2),         array.stride(3)};
  return {first, array.stride(0), array.stride(1)};
}

Strided<const float> mask_of(const Input& mask, const Input& query, Index keys) {
  if (!mask.is_valid()) return {};
  require(mask.ndim() == 4, "mask", "have four dimensions");
  const auto broadcast = [&](size_t dimension) {
    return extent(mask, dimension) == 1 ? 1 : extent(query, dimension);
  };
  require_shape(mask, "mask", {broadcast(0), broadcast(1), broadcast(2), keys});
  return strided(mask, "mask");
}

class Processor {
 public:
  Processor(const char* instructions, uintptr_t parallel_for)
      : executor_(executor_for(instructions, parallel_for)) {}

  void run_linear(const Input& x, const Input& weight, const Output& out, int threads) const {
    const float* in = floats(x, "x", x.ndim());
    float* totals = floats(out, "out", out.ndim());
    const Index rows = row_count(x), terms = last_extent(x), sums = last_extent(out);
    require_shape(weight, "weight", {sums, terms});
    require(row_count(out) == rows, "out", "have a row for each row of x");
    const Factors factors{weight.data(),   element_of(weight, "weight"), sums, terms, weight.stride(0),
                          weight.stride(1)};
    const nb::gil_scoped_release released;
    linear(executor(threads), {in, terms, factors, totals, sums, rows});
  }

  void run_row_means(const Input& x, const Output& out, int threads) const {
    const float* in = floats(x, "x", x.ndim());
    float* means = floats(out, "out", out.ndim());
    require(static_cast<Index>(out.size()) == row_count(x), "out", "have a number for each row of x");
    const nb::gil_scoped_release released;
    row_means(executor(threads), in, row_count(x), last_extent(x), means);
  }

  void run_attention(const Input& query, const Input& key, const Input& value, const Input& mask, bool causal,
                     float scale, float cap, const Output& out, int threads) const {
    require(query.ndim() == 4 && key.ndim() == 4, "query and key", "have four dimensions");
    const Index batch = extent(query, 0), heads = extent(query, 1), queries = extent(query, 2);
    const Index width = extent(query, 3), key_heads = extent(key, 1), keys = extent(key, 2);
    require_shape(key, "key", {batch, key_heads, keys, width});
    require_shape(value, "value", {batch, key_heads, keys, width});
    require_shape(out, "out", {batch, queries, heads, width});
    require(key_heads > 0 && heads % key_heads == 0, "query",
            "have a whole number of heads for each of key's");
    const Attention attention{
        .batch = batch,
        .heads = heads,
        .key_heads = key_heads,
        .queries = queries,
        .query = strided(query, "query"),
        .keys = heads_of(key, "key"),
        .values = heads_of(value, "value"),
        .mask = mask_of(mask, query, keys),
        .causal = causal,
        .scoring = {scale, cap},
        .out = {floats(out, "out", 4), {queries * heads * width, width, heads * width}},
    };
    const nb::gil_scoped_release released;
    attend(executor(threads), attention);
  }

 private:
  Executor executor(int threads) const {
    require(threads > 0, "threads", "be positive");
    return {executor_.kernels, executor_.parallel_for, threads};
  }

  Executor executor_;
};

}  // namespace

void constrain::kernels::bind_processor(nb::module_& module) {
  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const char*, uintptr_t>(), "instructions"_a, "parallel_for"_a)
      .def("linear", &Processor::run_linear)
      .def("row_means", &Processor::run_row_means)
      .def("attend", &Processor::run_attention, "query"_a, "key"_a, "value"_a, "mask"_a.none(), "causal"_a,
           "scale"_a, "cap"_a, "out"_a, "threads"_a);
}
