// What an executor can tell of a step without running it.
#include <map>
#include <utility>

#include "nybble/program/executor.h"
#include "nybble/program/operation_cost.h"

namespace nybble {

// Gives operands their heights and no memory, which is enough to tell how many tokens a node takes.
class Executor::SizingFrame final : public Frame {
 public:
  SizingFrame(const Executor& executor, const StepInput& step) : executor_(&executor), step_(&step) {}

  [[nodiscard]] const StepInput& step() const override { return *step_; }
  MatrixView read(Value value) override {
    const bool has_all = executor_->program_.matrices[value.matrix].height == Height::kTokens;
    return {.rows = has_all ? step_->tokens : step_->logit_count};
  }
  MatrixView write(Value value) override { return read(value); }
  PackedWeight weight(WeightId /*weight*/) override { return {}; }
  [[nodiscard]] const float* vector(std::optional<VectorId> /*vector*/) const override { return nullptr; }
  [[nodiscard]] std::byte* pages(StateId /*rows*/) const override { return nullptr; }
  [[nodiscard]] RaggedBatch batch(StateId /*rows*/) const override { return step_->batch; }
  SlotView slots(StateId /*slot*/) override { return {}; }

 private:
  const Executor* executor_;
  const StepInput* step_;
};

double Executor::microseconds(Section section, const StepInput& step) const {
  SizingFrame frame(*this, step);
  double total = 0;
  std::map<std::pair<const void*, int64_t>, double>
      known;  // an assessment takes a while, and layers are alike
  for_each_node(section, step, [&](const PlannedNode& node) {
    const int64_t tokens = node.tokens(frame);
    const auto [entry, is_new] = known.try_emplace({node.operation, tokens});
    if (is_new) entry->second = node.microseconds(tokens, device_);
    total += entry->second;
  });
  if (section == Section::kHead) total += microseconds_of(*sampler_, step.logit_count, device_);
  if (section == Section::kDrafterHead) total += microseconds_of(*draft_sampler_, step.logit_count, device_);
  return total;
}

int64_t Executor::calls(std::string_view role, const StepInput& step) const {
  SizingFrame frame(*this, step);
  int64_t count = 0;
  for (const Section section : {Section::kBody, Section::kHead}) {
    for_each_node(section, step, [&](const PlannedNode& node) {
      if (node.role == role && node.tokens(frame) > 0) ++count;
    });
  }
  return count;
}

}  // namespace nybble
