// Exact arithmetic on the CPU: the runtime's on packed weights, and that of `exact(model)` on torch's
// tensors.
//
// Every sum of products is defined in one way: start at zero and take the terms in order, each with one fused
// multiply-add in float32. Vectors run across different sums, never along one, and a thread takes whole sums.
// So the number of rows, the blocking, the thread count and the instruction set cannot change a bit.
#pragma once

#include "packed.hpp"

namespace constrain::kernels {

// Up to this many rows, a product is bound by memory, and the factors are not copied into panels.
constexpr Index kStreamedRows = 6;

// Weights, keys or values where torch keeps them: one line of `terms` factors for each of `sums` sums.
struct Factors {
  const void* data;
  Element element;
  Index sums, terms;
  Index sum_step, term_step;

  Factors moved(Index elements) const {
    Factors result = *this;
    result.data = static_cast<const char*>(data) + elements * size_of(element);
    return result;
  }
  Factors part(Index first_sum, Index count) const {
    Factors result = moved(first_sum * sum_step);
    result.sums = count;
    return result;
  }
  Factors transposed() const { return {data, element, terms, sums, term_step, sum_step}; }
};

// For each row of `in` and each line of `factors`, their sum of products goes to `out`.
struct Product {
  const float* in;
  Index in_step;
  Factors factors;
  float* out;
  Index out_step;
  Index rows;

  Product part(Index first_row, Index row_count, Index first_sum, Index sum_count) const {
    return {in + first_row * in_step,
            in_step,
            factors.part(first_sum, sum_count),
            out + first_row * out_step + first_sum,
            out_step,
            row_count};
  }
};

// The inner loops for one instruction set. They run on the calling thread.
struct Kernels {
  const char* name;
  void (*multiply)(const Product& product);
  // Turns scores into softmax weights, not yet divided by their total. `count` is a multiple of
  // kWidestVector.
  void (*weigh)(float* scores, const float* mask, Index count, Scoring scoring);
  // The sum of e to the (logit - top), where `top` is the largest logit.
  double (*total_weight)(const float* logits, Index count, float top);

  // The rest is the runtime's. Those that take a row may touch it up to the next multiple of kPanel.
  void (*float_linear)(const LinearTask& task);
  void (*int8_linear)(const LinearTask& task);
  void (*attend_pages)(const AttentionTask& task);
  void (*round_row)(float* row, Index count, Element element);
  void (*narrow_row)(const float* row, Index count, Element element, void* out);
  void (*embed)(const Matrix& matrix, Index id, float* out);
  void (*activate)(const float* gate, const float* up, Index count, Activation activation, float* out);
  void (*cap_row)(const float* in, Index count, float cap, float* out);
  void (*quantize)(const float* row, Index count, float threshold, QuantizedRow& out);
};

extern const Kernels kAvx512, kAvx2, kNeon, kPlain;

// Those that this processor can run, the fastest first.
std::vector<const Kernels*> usable_kernels();

// `torch_parallel_for` of torch's stable C interface. A pool of our own would fight torch's for the cores.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context), void* context);

struct Executor {
  const Kernels* kernels;
  ParallelFor parallel_for;
  Index threads;
};

// Dense rows, one for each batch row, head and query.
template <typename T>
struct Strided {
  T* data;
  Index steps[3];

  T* at(Index first, Index second, Index third) const {
    return data + first * steps[0] + second * steps[1] + third * steps[2];
  }
};

// A layer's keys or values. In `first`, which is one head's, a line is a token.
struct Heads {
  Factors first;
  Index batch_step, head_step;

  Factors at(Index batch, Index head) const { return first.moved(batch * batch_step + head * head_step); }
};

struct Attention {
  Index batch, heads, key_heads, queries;
  Strided<const float> query;
  Heads keys, values;
  Strided<const float> mask;  // Added to the scores, with kHidden for a key that is not seen. May be null.
  bool causal;                // Without a mask, whether query i sees only the keys up to i.
  Scoring scoring;
  Strided<float> out;
};

void linear(const Executor& executor, const Product& product);
void attend(const Executor& executor, const Attention& attention);
void row_means(const Executor& executor, const float* in, Index rows, Index width, float* out);

}  // namespace constrain::kernels
