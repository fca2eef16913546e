#include "nybble/program/buffers.h"

#include <algorithm>
#include <limits>
#include <map>

namespace nybble {
namespace {

constexpr size_t kForever = std::numeric_limits<size_t>::max();

// In nodes, from the start of the body.
struct Life {
  size_t first = 0;
  size_t last = 0;
};

// By matrix. One that fusion has left unused has none.
std::map<size_t, Life> find_lives(const Program& program) {
  std::map<size_t, Life> lives;
  const size_t head_end = program.body.size() + program.head.size() - 1;
  size_t time = 0;
  for (const auto* section : program.sections()) {
    for (const Node& node : *section) {
      for (const auto* values : {&node.uses.writes, &node.uses.reads}) {
        for (const Value& value : *values) {
          Life& life = lives.try_emplace(value.matrix, Life{time}).first->second;
          // The head may run again.
          life.last = section == &program.head && life.first < program.body.size() ? head_end : time;
        }
      }
      ++time;
    }
  }
  lives.at(program.logits.matrix).last = head_end;
  if (const auto& drafter = program.drafter) {
    for (const Value& kept : {drafter->state, drafter->next_state, drafter->pass.logits})
      lives.at(kept.matrix).last = kForever;
  }
  return lives;
}

}  // namespace

// The largest first, each at the lowest offset that is free for its whole life.
Buffers::Buffers(const Program& program, const BufferSizes& sizes) {
  for (const Program::Matrix& matrix : program.matrices) {
    const DType dtype = matrix.precision == Precision::kFloat32 ? DType::kFloat32 : sizes.activation_dtype;
    const int64_t row_bytes = round_up(matrix.columns * size_of(dtype), 16);
    const int64_t rows = matrix.height == Height::kTokens ? sizes.tokens : sizes.logit_rows;
    places_.push_back({dtype, matrix.height, row_bytes, Arena::footprint(rows * row_bytes)});
  }
  const std::map<size_t, Life> lives = find_lives(program);
  std::vector<std::pair<size_t, Life>> order(lives.begin(), lives.end());
  std::stable_sort(order.begin(), order.end(), [&](const auto& one, const auto& other) {
    return places_[one.first].bytes > places_[other.first].bytes;
  });
  for (size_t placed = 0; placed < order.size(); ++placed) {
    const Life life = order[placed].second;
    std::multimap<int64_t, int64_t> taken;  // from a start to its end
    for (const auto& [other, other_life] : std::span(order).first(placed)) {
      if (other_life.first > life.last || other_life.last < life.first) continue;
      taken.emplace(places_[other].offset, places_[other].offset + places_[other].bytes);
    }
    Place& place = places_[order[placed].first];
    for (const auto& [start, end] : taken) {
      if (start >= place.offset + place.bytes) break;
      place.offset = std::max(place.offset, end);
    }
    bytes_ = std::max(bytes_, place.offset + place.bytes);
  }
}

MatrixView Buffers::view(Value value, std::byte* memory, const StepInput& step) const {
  const Place& place = places_[value.matrix];
  const int64_t element = size_of(place.dtype);
  return {memory + place.offset + value.first_column * element, place.dtype,
          place.height == Height::kTokens ? step.tokens : step.logit_count, value.columns,
          place.row_bytes / element};
}

}  // namespace nybble
