// Bias and penalties, for both back ends that run on the host. Without adjustments these do nothing.
#pragma once

#include "nybble/ops/sample.h"

namespace nybble::host {

// Takes every row, because the draws overwrite the token ids that it reads.
void adjust_logits(const SampleOp::Arguments& arguments);
void restore_logits(const SampleOp::Arguments& arguments, int64_t row);

}  // namespace nybble::host
