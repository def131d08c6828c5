// Transitions. A derivative is taken once for each class of bytes that a state can tell apart.
#include "arena.hpp"

namespace constrain {

Id Arena::add_transition(Id state, uint8_t byte) {
  if (const int expected = only_byte(state); expected >= 0) {
    // Most states are the inside of a literal; they do without a row.
    if (byte != expected) return kNothing;
    const Shape shape = shapes_[state];
    return shape.kind == Kind::Concat && shape.a == single_bytes_[byte] ? shape.b : derivative(state, byte);
  }
  poll();
  const Descent descent(*this);
  const Id partition = partition_of(state);
  const Id next = derivative(state, byte);
  rows_[states_[state].row + class_maps_[partition][byte]] = next;
  return next;
}

Id Arena::derivative(Id state, uint8_t byte) {
  Shape shape = shapes_[state];
  std::vector<Id> parts;
  switch (shape.kind) {
    case Kind::Nothing:
    case Kind::Epsilon:
      break;
    case Kind::Set:
      return test_bit(byte_sets_[shape.a].data(), byte) ? kEpsilon : kNothing;
    case Kind::Concat:
      for (; shape.kind == Kind::Concat; shape = shapes_[state]) {
        const Id rest = concat(derive(shape.a, byte), shape.b);
        if (!nullable(shape.a) && parts.empty()) return rest;
        parts.push_back(rest);
        if (!nullable(shape.a)) return any_of(std::move(parts));
        state = shape.b;
      }
      parts.push_back(derive(state, byte));
      return any_of(std::move(parts));
    case Kind::Any:
      for (Id part : lists_[shape.a]) {
        if (const Id rest = derive(part, byte); rest != kNothing) parts.push_back(rest);
      }
      return any_of(std::move(parts));
    case Kind::All:
      for (Id part : lists_[shape.a]) {
        parts.push_back(derive(part, byte));
        if (parts.back() == kNothing) return kNothing;
      }
      return all_of(std::move(parts));
    case Kind::Repeat: {
      const Id started = derive(shape.a, byte);
      if (started == kNothing) break;
      return concat(started, repeat(shape.a, shape.b - (shape.b > 0), shape.c - (shape.c != kUnbounded)));
    }
    case Kind::Minus:
      return minus(derive(shape.a, byte), derive(shape.b, byte));
    case Kind::Except:
      return except_words(step(shape.a, byte), derive(shape.b, byte));
    case Kind::Length: {
      const bool begins_one = nullable(shape.d);
      if (begins_one && shape.c == 0) break;
      return length(derive(shape.a, byte), shape.b - (begins_one && shape.b > 0),
                    shape.c - (begins_one && shape.c != kUnbounded), derive(shape.d, byte));
    }
    case Kind::Words:
      return words(shape.a, word_lists_[shape.a].step({shape.b, shape.c, shape.d}, byte));
    case Kind::Multiple:
      if (!alphabet_[byte]) break;
      if (byte < '0' || byte > '9') return state;
      return digit_multiple(shape.a,
                            static_cast<uint32_t>((shape.b * uint64_t{10} + (byte - '0')) % shape.a));
  }
  return kNothing;
}

// Also gives the state its row.
Id Arena::partition_of(Id state) {
  if (const int byte = only_byte(state); byte >= 0) return static_cast<Id>(byte) + 1;
  if (states_[state].row == 0) {
    const Descent descent(*this);
    const Id partition = find_partition(state);
    states_[state].partition = partition;
    states_[state].row = size32(rows_);
    rows_.resize(rows_.size() + representatives_[partition].size(), kNone);
  }
  return states_[state].partition;
}

Id Arena::find_partition(Id state) {
  Shape shape = shapes_[state];
  std::vector<Id> partitions;
  switch (shape.kind) {
    case Kind::Nothing:
    case Kind::Epsilon:
      return 0;
    case Kind::Set:
    case Kind::Words:
    case Kind::Multiple:
      return partition_of_leaf(shape);
    case Kind::Repeat:
      return partition_of(shape.a);
    case Kind::Concat:
      if (!nullable(shape.a)) return partition_of(shape.a);
      for (; shape.kind == Kind::Concat && nullable(shape.a); shape = shapes_[state]) {
        partitions.push_back(partition_of(shape.a));
        state = shape.b;
      }
      partitions.push_back(partition_of(state));
      break;
    case Kind::Any:
    case Kind::All:
      for (Id part : lists_[shape.a]) partitions.push_back(partition_of(part));
      break;
    case Kind::Minus:
    case Kind::Except:
      partitions = {partition_of(shape.a), partition_of(shape.b)};
      break;
    case Kind::Length:
      partitions = {partition_of(shape.a), partition_of(shape.d)};
      break;
  }
  return refine(partitions);
}

// Apart from `find_partition`, so that the labels take no room in each level of its recursion.
Id Arena::partition_of_leaf(const Shape& shape) {
  Labels labels;
  if (shape.kind == Kind::Words) {
    const ByteSet next = word_lists_[shape.a].next_bytes({shape.b, shape.c, shape.d});
    for (uint16_t byte = 0; byte < 256; ++byte) labels[byte] = next[byte] ? byte : 256;
    return intern_partition(labels);
  }
  if (shape.kind == Kind::Multiple) {
    for (uint16_t byte = 0; byte < 256; ++byte)
      labels[byte] = byte >= '0' && byte <= '9' ? byte : alphabet_[byte];
    return intern_partition(labels);
  }
  if (memo_slot(partition_of_set_, shape.a, kNone) == kNone) {
    const auto bits = byte_sets_[shape.a];
    for (Id byte = 0; byte < 256; ++byte) labels[byte] = test_bit(bits.data(), byte);
    partition_of_set_[shape.a] = intern_partition(labels);
  }
  return partition_of_set_[shape.a];
}

// The coarsest partition that separates all that these separate.
Id Arena::refine(std::span<Id> partitions) {
  std::ranges::sort(partitions);
  partitions = {partitions.begin(), std::unique(partitions.begin(), partitions.end())};
  if (partitions.size() == 1) return partitions[0];
  const Id key = refined_lists_.intern(partitions);
  if (memo_slot(refinements_, key, kNone) != kNone) return refinements_[key];

  // Those that set one byte apart come first, and need no pass over all the bytes.
  const auto general = std::ranges::upper_bound(partitions, Id{256});
  Labels labels{};
  size_t label_count = 1;
  std::vector<uint16_t> label_of_pair;
  for (Id partition : std::span(general, partitions.end())) {
    const size_t class_count = representatives_[partition].size();
    label_of_pair.assign(label_count * class_count, UINT16_MAX);
    label_count = 0;
    for (size_t byte = 0; byte < 256; ++byte) {
      uint16_t& label = label_of_pair[labels[byte] * class_count + class_maps_[partition][byte]];
      if (label == UINT16_MAX) label = static_cast<uint16_t>(label_count++);
      labels[byte] = label;
    }
  }
  for (Id partition : std::span(partitions.begin(), general)) {
    if (partition != 0) labels[partition - 1] = static_cast<uint16_t>(255 + partition);
  }
  return refinements_[key] = intern_partition(labels);
}

// Bytes with equal labels, which are below 512, share a class.
Id Arena::intern_partition(const Labels& labels) {
  std::array<int16_t, 512> class_of_label;
  class_of_label.fill(-1);
  ClassMap classes;
  std::vector<uint8_t> representatives;
  for (uint8_t byte : kPreferredBytes) {
    int16_t& known = class_of_label[labels[byte]];
    if (known < 0) {
      known = static_cast<int16_t>(representatives.size());
      representatives.push_back(byte);
    }
    classes[byte] = static_cast<uint8_t>(known);
  }
  const auto [id, is_new] = partitions_.insert(classes);
  if (is_new) {
    class_maps_.push_back(classes);
    representatives_.push_back(std::move(representatives));
  }
  return id;
}

const std::vector<uint8_t>& Arena::distinct_bytes(Id state, Id other) {
  Id partitions[] = {partition_of(state), partition_of(other)};
  return representatives_[refine(partitions)];
}

ByteSet Arena::next_bytes(Id state) {
  ByteSet bytes;
  if (const int byte = only_byte(state); byte >= 0) {
    return bytes.set(static_cast<size_t>(byte), step(state, static_cast<uint8_t>(byte)) != kNothing);
  }
  for (size_t byte = 0; byte < 256; ++byte) bytes[byte] = step(state, static_cast<uint8_t>(byte)) != kNothing;
  return bytes;
}

}  // namespace constrain
