// Softmax weights, for the `Lanes` that the including file has defined. Every step is one that IEEE 754
// defines to the bit, and every score takes the same steps wherever it stands.
#pragma once

namespace constrain::kernels {
namespace {

// Far enough from underflow that no weight is subnormal, which would be slow.
constexpr float kExponentRange = 64;

// e to the x within 2 units of the last place, for x within kExponentRange of zero.
CONSTRAIN_INLINE Lanes::Vector exponential(Lanes::Vector x) {
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const auto rounded = Lanes::fma(x, Lanes::all(1.44269504f), Lanes::all(kRounder));
  const auto doublings = Lanes::add(rounded, Lanes::all(-kRounder));
  // The logarithm of 2 is taken in two parts.
  auto rest = Lanes::fma(doublings, Lanes::all(-0x1.62e43p-1f), x);
  rest = Lanes::fma(doublings, Lanes::all(0x1.05c61p-29f), rest);
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  auto series = Lanes::all(1.f / 5040);
  for (const float coefficient : kTaylor) series = Lanes::fma(series, rest, Lanes::all(coefficient));
  return Lanes::multiply(series, Lanes::low_bits_as_exponent(rounded));
}

// cap * tanh(score / cap)
CONSTRAIN_INLINE Lanes::Vector capped(Lanes::Vector score, float cap) {
  const auto low = Lanes::all(-kExponentRange), high = Lanes::all(kExponentRange);
  auto twice = Lanes::multiply(score, Lanes::all(2 / cap));
  twice = Lanes::if_less(twice, low, low, Lanes::if_less(high, twice, high, twice));
  const auto divisor = Lanes::add(exponential(twice), Lanes::all(1));
  return Lanes::add(Lanes::all(cap), Lanes::divide(Lanes::all(-2 * cap), divisor));
}

void weigh(float* scores, const float* mask, Index count, Scoring scoring) {
  const auto lowest = Lanes::all(std::numeric_limits<float>::lowest());
  auto tops = lowest;
  for (Index key = 0; key < count; key += Lanes::kCount) {
    auto score = Lanes::multiply(Lanes::load(scores + key), Lanes::all(scoring.scale));
    if (scoring.cap != 0) score = capped(score, scoring.cap);
    // A hidden key's score may be anything, even NaN.
    const auto bias = Lanes::load(mask + key);
    score = Lanes::if_less(bias, lowest, bias, Lanes::add(score, bias));
    tops = Lanes::if_less(tops, score, score, tops);
    Lanes::store(scores + key, score);
  }
  float top[Lanes::kCount];
  Lanes::store(top, tops);
  const auto shift = Lanes::all(-*std::max_element(top, top + Lanes::kCount));
  const auto low = Lanes::all(-kExponentRange);
  for (Index key = 0; key < count; key += Lanes::kCount) {
    const auto x = Lanes::add(Lanes::load(scores + key), shift);
    const auto weight = exponential(Lanes::if_less(x, low, low, x));
    Lanes::store(scores + key, Lanes::if_less(x, low, Lanes::all(0), weight));
  }
}

// Logit i goes to total i modulo kWidestVector: in float32 within a block, and in float64 across blocks.
double total_weight(const float* logits, Index count, float top) {
  constexpr Index kBlock = 16 * kWidestVector;
  const auto shift = Lanes::all(-top), low = Lanes::all(-kExponentRange);
  double totals[kWidestVector] = {}, total = 0;
  float last[kBlock], sums[kWidestVector];
  for (Index first = 0; first < count; first += kBlock) {
    const float* block = logits + first;
    if (count - first < kBlock) {
      std::fill(std::copy(block, logits + count, last), last + kBlock, kHidden);
      block = last;
    }
    for (Index lane = 0; lane < kWidestVector; lane += Lanes::kCount) {
      auto sum = Lanes::all(0);
      for (Index at = lane; at < kBlock; at += kWidestVector) {
        const auto x = Lanes::add(Lanes::load(block + at), shift);
        sum = Lanes::add(sum,
                         Lanes::if_less(x, low, Lanes::all(0), exponential(Lanes::if_less(x, low, low, x))));
      }
      Lanes::store(sums + lane, sum);
    }
    for (Index lane = 0; lane < kWidestVector; ++lane) totals[lane] += sums[lane];
  }
  for (const double each : totals) total += each;
  return total;
}

}  // namespace
}  // namespace constrain::kernels
