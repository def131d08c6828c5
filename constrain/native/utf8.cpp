// Sets of characters as byte patterns: well-formed UTF-8 only, with no overlong form and no surrogate.
#include "arena.hpp"

namespace constrain {
namespace {

struct Encoding {
  uint32_t first, last;
  uint32_t lead_marker;
  int continuation_bytes;
};

constexpr Encoding kEncodings[] = {
    {0x0, 0x7F, 0x00, 0},      {0x80, 0x7FF, 0xC0, 1},       {0x800, 0xD7FF, 0xE0, 2},
    {0xE000, 0xFFFF, 0xE0, 2}, {0x10000, 0x10FFFF, 0xF0, 3},
};

// The parts of `ranges` from `first` to `last`, sorted and merged.
CharRanges clip(const CharRanges& ranges, uint32_t first, uint32_t last) {
  CharRanges clipped, merged;
  for (const auto& [low, high] : ranges) {
    if (low <= high && low <= last && high >= first)
      clipped.emplace_back(std::max(low, first), std::min(high, last));
  }
  std::ranges::sort(clipped);
  for (const auto& [low, high] : clipped) {
    if (merged.empty() || low > merged.back().second + 1) merged.emplace_back(low, high);
    merged.back().second = std::max(merged.back().second, high);
  }
  return merged;
}

}  // namespace

Id Arena::chars(const CharRanges& ranges) {
  std::vector<IdPair> tails_and_bytes;
  for (const Encoding& encoding : kEncodings) {
    const CharRanges clipped = clip(ranges, encoding.first, encoding.last);
    if (clipped.empty()) continue;
    const int shift = 6 * encoding.continuation_bytes;
    for (uint32_t lead = clipped.front().first >> shift; lead <= clipped.back().second >> shift; ++lead) {
      const Id tail = utf8_tail(clipped, lead << shift, encoding.continuation_bytes);
      tails_and_bytes.push_back({tail, encoding.lead_marker | lead});
    }
  }
  return by_next_byte(tails_and_bytes);
}

// The last `length` bytes of the characters in the block that starts at `base`.
Id Arena::utf8_tail(const CharRanges& ranges, uint32_t base, int length) {
  const uint32_t last = base + (1u << (6 * length)) - 1;
  const auto range =
      std::ranges::partition_point(ranges, [&](const auto& other) { return other.second < base; });
  if (range == ranges.end() || range->first > last) return kNothing;
  if (length == 0) return kEpsilon;
  if (range->first <= base && range->second >= last) {
    return concat(byte_set(ByteSet(UINT64_MAX) << 0x80), utf8_tail(ranges, base, length - 1));
  }
  std::vector<IdPair> tails_and_bytes;
  for (uint32_t bits = 0; bits < 64; ++bits) {
    tails_and_bytes.push_back(
        {utf8_tail(ranges, base + (bits << (6 * (length - 1))), length - 1), 0x80 | bits});
  }
  return by_next_byte(tails_and_bytes);
}

// One alternative for each distinct tail, led by the set of bytes that have it.
Id Arena::by_next_byte(const std::vector<IdPair>& tails_and_bytes) {
  Interner<Id> tails;
  std::vector<ByteSet> leads;
  for (const auto [tail, byte] : tails_and_bytes) memo_slot(leads, tails.intern(tail), {}).set(byte);
  std::vector<Id> alternatives;
  for (Id at = 0; at < leads.size(); ++at) alternatives.push_back(concat(byte_set(leads[at]), tails[at]));
  return any_of(std::move(alternatives));
}

}  // namespace constrain
