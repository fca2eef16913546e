#pragma once

#include "nybble/ops/linear.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

// kTokens is 1 or 8.
template <int kTokens>
void launch_strip_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context);

// kTokens is 16 or 64.
template <int kTokens>
void launch_tiled_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context);

void launch_pipelined_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                             const LaunchContext& context);

void launch_split_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context);

}  // namespace nybble::cuda
