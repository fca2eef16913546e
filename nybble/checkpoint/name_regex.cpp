#include "nybble/checkpoint/name_regex.h"

#include <algorithm>
#include <utility>

#include "nybble/core/error.h"

namespace nybble {
namespace {

using Characters = std::bitset<256>;

// No name is this long, so more repeats than this change nothing.
constexpr int kUnbounded = NameRegex::kLongestName + 1;
constexpr int kMaxGroupDepth = 16;

Characters between(uint8_t first, uint8_t last) {
  Characters characters;
  for (int character = first; character <= last; ++character) characters.set(character);
  return characters;
}

Characters only(char character) { return between(character, character); }

Characters escaped(char letter) {
  const Characters digits = between('0', '9');
  const Characters word = digits | between('a', 'z') | between('A', 'Z') | only('_');
  const Characters spaces = between('\t', '\r') | only(' ');
  if (letter == 'd' || letter == 'D') return letter == 'd' ? digits : ~digits;
  if (letter == 'w' || letter == 'W') return letter == 'w' ? word : ~word;
  if (letter == 's' || letter == 'S') return letter == 's' ? spaces : ~spaces;
  require(letter == '_' || (word & only(letter)).none(), "the escape \\", letter, " is not supported");
  return only(letter);
}

}  // namespace

class NameRegex::Parser {
 public:
  explicit Parser(std::string_view pattern) : rest_(pattern) {}

  Node whole() {
    Node node = choice(0);
    require(rest_.empty(), "its parentheses do not pair up");
    return node;
  }

 private:
  bool accept(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char next() {
    require(!rest_.empty(), "it ends too early");
    return std::exchange(rest_, rest_.substr(1)).front();
  }

  Node choice(int depth) {
    require(depth <= kMaxGroupDepth, "its groups are nested more than ", kMaxGroupDepth, " deep");
    Node node{.kind = Kind::kChoice};
    do {
      Node& sequence = node.children.emplace_back();
      while (!rest_.empty() && rest_.front() != '|' && rest_.front() != ')') {
        sequence.children.push_back(with_repeat(atom(depth)));
      }
    } while (accept("|"));
    return node;
  }

  Node atom(int depth) {
    if (accept("(")) return group(depth);
    if (accept("^") || accept("\\A")) return {.kind = Kind::kStart};
    if (accept("$") || accept("\\Z")) return {.kind = Kind::kEnd};
    if (accept("[")) return {.kind = Kind::kCharacter, .characters = character_class()};
    if (accept(".")) return {.kind = Kind::kCharacter, .characters = ~Characters()};
    require(rest_.find_first_of("*+?{") != 0, "it has a repeat with nothing to repeat");
    return {.kind = Kind::kCharacter, .characters = accept("\\") ? escaped(next()) : only(next())};
  }

  Node group(int depth) {
    Node node;
    if (accept("?=")) {
      node.kind = Kind::kAhead;
    } else if (accept("?!")) {
      node.kind = Kind::kNotAhead;
    } else {
      require(accept("?:") || !accept("?"), "only the (?:, (?= and (?! kinds of group are supported");
    }
    node.children.push_back(choice(depth + 1));
    require(accept(")"), "its parentheses do not pair up");
    return node;
  }

  Characters character_class() {
    const bool negated = accept("^");
    Characters characters;
    do {
      const char first = next();
      if (first == '\\') {
        characters |= escaped(next());
      } else if (!rest_.starts_with("-]") && accept("-")) {
        characters |= between(first, next());
      } else {
        characters |= only(first);
      }
    } while (!accept("]"));
    return negated ? ~characters : characters;
  }

  int count_or(int fallback) {
    const size_t digits = std::min(rest_.find_first_not_of("0123456789"), rest_.size());
    int count = 0;
    for (size_t digit = 0; digit < digits; ++digit) count = std::min(count * 10 + (next() - '0'), kUnbounded);
    return digits > 0 ? count : fallback;
  }

  Node with_repeat(Node repeated) {
    Node node{.kind = Kind::kRepeat, .most = kUnbounded};
    if (accept("+")) {
      node.least = 1;
    } else if (accept("?")) {
      node.most = 1;
    } else if (accept("{")) {
      node.least = count_or(0);
      node.most = accept(",") ? count_or(kUnbounded) : node.least;
      require(accept("}") && node.least <= node.most, "it has a malformed {m,n} repeat");
    } else if (!accept("*")) {
      return repeated;
    }
    accept("?");  // laziness changes which match is found, not whether there is one
    node.children.push_back(std::move(repeated));
    return node;
  }

  std::string_view rest_;
};

class NameRegex::Matcher {
 public:
  Matcher(std::string_view name, int64_t& steps_left) : name_(name), steps_left_(steps_left) {}

  Positions advance(const Node& node, Positions from) {
    require(--steps_left_ >= 0, "matching takes too long");
    switch (node.kind) {
      case Kind::kStart:
        return from & Positions().set(0);
      case Kind::kEnd:
        return from & Positions().set(name_.size());
      case Kind::kCharacter:
        return keep(from,
                    [&](size_t position) {
                      return position < name_.size() &&
                             node.characters[static_cast<uint8_t>(name_[position])];
                    })
               << 1;
      case Kind::kAhead:
      case Kind::kNotAhead:
        return keep(from, [&](size_t position) {
          return advance(node.children[0], Positions().set(position)).any() == (node.kind == Kind::kAhead);
        });
      case Kind::kSequence:
        for (auto child = node.children.begin(); child != node.children.end() && from.any(); ++child) {
          from = advance(*child, from);
        }
        return from;
      case Kind::kChoice:
        return choose(node, from);
      case Kind::kRepeat:
        return repeat(node, from);
    }
    return {};
  }

 private:
  template <class Predicate>
  Positions keep(Positions positions, Predicate predicate) {
    for (size_t position = 0; position <= name_.size(); ++position) {
      if (positions[position] && !predicate(position)) positions.reset(position);
    }
    return positions;
  }

  Positions choose(const Node& node, Positions from) {
    Positions reached;
    for (const Node& child : node.children) reached |= advance(child, from);
    return reached;
  }

  Positions repeat(const Node& node, Positions from) {
    for (int count = 0; count < node.least && from.any(); ++count) from = advance(node.children[0], from);
    Positions reached = from;
    for (int count = node.least; count < node.most && from.any(); ++count) {
      from = advance(node.children[0], from) & ~reached;
      reached |= from;
    }
    return reached;
  }

  std::string_view name_;
  int64_t& steps_left_;
};

NameRegex::NameRegex(std::string_view pattern) {
  require(pattern.size() <= kLongestPattern, "it is longer than ", kLongestPattern, " characters");
  root_ = Parser(pattern).whole();
}

NameRegex::Positions NameRegex::match(std::string_view name, Positions starts, int64_t& steps_left) const {
  require(name.size() <= kLongestName, name, " is longer than ", kLongestName, " characters");
  return Matcher(name, steps_left).advance(root_, starts);
}

}  // namespace nybble
