#include "nybble/engine/step_cost.h"

namespace nybble {
namespace {

StepInput shape_of(int64_t sequences, int64_t draft_tokens, int64_t logit_rows) {
  const auto runs = static_cast<int32_t>(sequences);
  const auto tokens = static_cast<int32_t>(sequences * (1 + draft_tokens));
  return {.tokens = tokens,
          .batch = {.sequences = runs, .short_runs = runs, .short_tokens = tokens},
          .has_drafts = draft_tokens > 0,
          .logit_count = logit_rows};
}

}  // namespace

double model_microseconds(const Executor& executor, int64_t sequences, int64_t draft_tokens) {
  const StepInput step = shape_of(sequences, draft_tokens, sequences * (1 + draft_tokens));
  return executor.microseconds(Section::kBody, step) + executor.microseconds(Section::kHead, step);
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

}  // namespace nybble
