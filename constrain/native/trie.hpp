// A byte trie of tokens, or of what is left of them.
//
// A node's children are made when it is opened. The vocabulary's trie is opened whole and is then immutable;
// of a trie of suffixes, most is never reached.
#pragma once

#include <compare>
#include <string>
#include <string_view>
#include <vector>

#include "common.hpp"

namespace constrain {

// A token from `offset` on.
struct Suffix {
  Id token;
  uint32_t offset;
  auto operator<=>(const Suffix&) const = default;
};

// All but the empty ones.
std::vector<Suffix> whole_tokens(const std::vector<std::string>& tokens);

class Trie {
 public:
  // The children of a node are adjacent. Its subtree holds the suffixes [begin, end); those before `own_end`
  // end here. Until it is opened, `children` is kNone and `children_end` is its depth.
  struct Node {
    uint32_t children, children_end;
    uint32_t begin, own_end, end;
  };
  static constexpr Id kRoot = 0;

  Trie(const std::vector<std::string>& tokens, std::vector<Suffix> members);
  // With every node open.
  static Trie opened(const std::vector<std::string>& tokens, std::vector<Suffix> members);

  bool is_open(Id node) const { return nodes[node].children != kNone; }
  void open(Id node);
  void open_all_under(Id node);

  // kNone if there is no such node.
  Id child(Id node, uint8_t byte) const;
  Id find(std::string_view prefix) const;

  std::span<const Suffix> ending_at(Id node) const { return slice(nodes[node].begin, nodes[node].own_end); }
  std::span<const Suffix> under(Id node) const { return slice(nodes[node].begin, nodes[node].end); }
  std::span<const Suffix> past(Id node) const { return slice(nodes[node].own_end, nodes[node].end); }
  size_t bytes() const {
    return nodes.capacity() * (sizeof(Node) + 1) + suffixes.capacity() * sizeof(Suffix) + 128;
  }

  std::vector<Node> nodes;
  std::vector<uint8_t> labels;  // The byte that leads to each node.
  std::vector<Suffix> suffixes;

 private:
  std::span<const Suffix> slice(uint32_t begin, uint32_t end) const {
    return {suffixes.data() + begin, end - begin};
  }

  const std::vector<std::string>& tokens_;
};

}  // namespace constrain
