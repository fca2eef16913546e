#include "nybble/engine/step_cost.h"

#include <algorithm>

namespace nybble {
namespace {

// It claims to have no drafts. Their attention is assessed at a long context, and so could not be compared
// with a plain step's.
StepInput shape_of(int64_t sequences, int64_t draft_tokens, int64_t logit_rows) {
  const auto runs = static_cast<int32_t>(sequences);
  const auto tokens = static_cast<int32_t>(sequences * (1 + draft_tokens));
  return {.tokens = tokens,
          .batch = {.sequences = runs, .short_runs = runs, .short_tokens = tokens},
          .logit_count = logit_rows};
}

double drafter_microseconds(const Executor& executor, int64_t sequences, int64_t draft_tokens) {
  const StepInput first = shape_of(sequences, draft_tokens, sequences);
  const double intake = executor.microseconds(Section::kIntake, first);
  if (draft_tokens == 0) return intake + executor.microseconds(Section::kDrafterState, first);
  const StepInput later = shape_of(sequences, 0, sequences);
  const double later_body =
      executor.microseconds(Section::kCarry, later) + executor.microseconds(Section::kDrafterBody, later);
  return intake + executor.microseconds(Section::kDrafterBody, first) +
         static_cast<double>(draft_tokens - 1) * later_body +
         static_cast<double>(draft_tokens) * executor.microseconds(Section::kDrafterHead, later);
}

}  // namespace

double model_microseconds(const Executor& executor, int64_t sequences, int64_t draft_tokens) {
  const StepInput step = shape_of(sequences, draft_tokens, sequences * (1 + draft_tokens));
  return executor.microseconds(Section::kBody, step) + executor.microseconds(Section::kHead, step);
}

double drafting_step_microseconds(const Executor& executor, int64_t sequences, int64_t draft_tokens) {
  constexpr double kStepOverhead = 20;  // of copies and the starts of graphs
  constexpr double kDraftOverhead = 50;
  // The costs are rough, and a draft that was not worth it is worse than one that was missed.
  constexpr double kCaution = 1.2;
  const auto cost_of = [&](int64_t tokens) {
    return model_microseconds(executor, sequences, tokens) +
           drafter_microseconds(executor, sequences, tokens);
  };
  const double plain = cost_of(0);
  if (draft_tokens == 0) return kStepOverhead + plain;
  const double added = kCaution * std::max(cost_of(draft_tokens) - plain, 0.0);
  return kStepOverhead + plain + added + (executor.device().backend == Backend::kCuda ? kDraftOverhead : 0);
}

}  // namespace nybble
