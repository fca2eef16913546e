#pragma once

#include "nybble/ops/fetch_experts.h"

namespace nybble::host {

// It only moves integers and bytes, so the reference and the CPU do the same.
void fetch_experts(const FetchExpertsOp& op, const FetchExpertsOp::Arguments& arguments);

}  // namespace nybble::host
