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

// kTokens is 16 or 64.
template <int kTokens>
void launch_native_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                          const LaunchContext& context);

// The FP8 kernel's workspace is the quantised input, and from this offset its scales.
inline int64_t fp8_scales_offset(const LinearOp& op, int64_t tokens) {
  return round_up(tokens * op.weight.columns, 256);
}

void launch_fp8_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                       const LaunchContext& context);

void launch_pipelined_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                             const LaunchContext& context);

void launch_split_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context);

}  // namespace nybble::cuda
