#pragma once

#include "nybble/program/executor.h"

namespace nybble {

// What the planner expects of a step in which `sequences` each verify `draft_tokens`, apart from reading
// their contexts.
double model_microseconds(const Executor& executor, int64_t sequences, int64_t draft_tokens = 0);
// The same with the program's drafter, which then drafts as many again. It is what a DraftPolicy compares, so
// it errs against drafts.
double drafting_step_microseconds(const Executor& executor, int64_t sequences, int64_t draft_tokens);

}  // namespace nybble
