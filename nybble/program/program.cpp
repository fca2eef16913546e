#include "nybble/program/program.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

class NotingFrame final : public Frame {
 public:
  mutable Uses uses;

  [[nodiscard]] const StepInput& step() const override { return step_; }
  MatrixView read(Value value) override { return note(uses.reads, value); }
  MatrixView write(Value value) override { return note(uses.writes, value); }
  PackedWeight weight(WeightId weight) override {
    uses.weights.push_back(weight);
    return {};
  }
  [[nodiscard]] const float* vector(std::optional<VectorId> /*vector*/) const override { return nullptr; }
  [[nodiscard]] std::byte* pages(StateId rows) const override {
    uses.rows.push_back(rows);
    return nullptr;
  }
  [[nodiscard]] RaggedBatch batch(StateId /*rows*/) const override { return {}; }
  SlotView slots(StateId /*slot*/) override {
    uses.slots = true;
    return {};
  }

 private:
  static MatrixView note(std::vector<Value>& values, Value value) {
    values.push_back(value);
    return {};
  }

  StepInput step_;
};

template <class Id, class Element>
Id append(std::vector<Element>& list, Element element) {
  list.push_back(std::move(element));
  return Id{list.size() - 1};
}

}  // namespace

Uses Uses::of(const std::function<void(Frame&)>& make_arguments) {
  NotingFrame frame;
  make_arguments(frame);
  return std::move(frame.uses);
}

Value Program::add_value(int64_t columns, Precision precision, Height height) {
  return {append<size_t>(matrices, Matrix{columns, precision, height}), 0, columns};
}

WeightId Program::add_weight(Weight weight) { return append<WeightId>(weights, std::move(weight)); }

VectorId Program::add_vector(std::vector<float> values) {
  return append<VectorId>(vectors, std::move(values));
}

StateId Program::add_state(std::function<StateKind(const Target&)> kind) {
  return append<StateId>(states, std::move(kind));
}

Pass Program::record_apart(const std::function<void()>& record) {
  Pass own{std::exchange(body, {}), std::exchange(head, {}), std::exchange(logits, {})};
  record();
  return {std::exchange(body, std::move(own.body)), std::exchange(head, std::move(own.head)),
          std::exchange(logits, own.logits)};
}

std::vector<const std::vector<Node>*> Program::sections() const {
  if (!drafter) return {&body, &head};
  return {&body, &head, &drafter->intake, &drafter->pass.body, &drafter->pass.head};
}

WeightId Program::owner_of(WeightId weight) const {
  const WeightId other = (*this)[weight].tied_to.value_or(weight);
  return (*this)[other].stack.format == (*this)[weight].stack.format ? other : weight;
}

std::vector<WeightId> Program::used_weights() const {
  std::vector<WeightId> used;
  for (const auto* section : sections()) {
    for (const Node& node : *section) {
      for (const WeightId weight : node.uses.weights) {
        if (std::ranges::count(used, owner_of(weight)) == 0) used.push_back(owner_of(weight));
      }
    }
  }
  return used;
}

bool Program::has(WeightKind kind) const { return std::ranges::count(weights, kind, &Weight::kind) > 0; }

}  // namespace nybble
