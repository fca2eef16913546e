// Kernels that work on each token by itself. Plain C++, shared by planner and launchers.
#pragma once

#include "nybble/ops/add_norm.h"
#include "nybble/ops/embedding.h"
#include "nybble/ops/join.h"
#include "nybble/ops/rope.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

// A head stays in registers between its sum of squares and its scaling. The code for narrow heads needs
// fewer, because it also rotates them whole.
constexpr int kNarrowRopeHead = 128;
constexpr int kWidestRopeHead = 256;
inline int rope_width(const RopeOp& op) {
  return op.heads.dimension <= kNarrowRopeHead && op.unrotated == 0 ? kNarrowRopeHead : kWidestRopeHead;
}
constexpr int kRopeWarps = 4;

// A row waits in shared memory for its sum of squares.
inline int64_t norm_shared_bytes(const AddNormOp& op) { return op.hidden * 4; }
Assessment assess_add_norm(const AddNormOp& op, int64_t tokens, const DeviceDescription& device);

// A head passes through shared memory on its way to a quantised cache.
inline int rope_shared_bytes(const RopeOp& op) {
  return is_quantized(op.kv_format) ? kRopeWarps * rope_width(op) * 4 : 0;
}
Assessment assess_rope(const RopeOp& op, int64_t tokens, const DeviceDescription& device);

void launch_embedding(const EmbeddingOp& op, const EmbeddingOp::Arguments& arguments,
                      const LaunchContext& context);
void launch_add_norm(const AddNormOp& op, const AddNormOp::Arguments& arguments,
                     const LaunchContext& context);
void launch_join(const JoinOp& op, const JoinOp::Arguments& arguments, const LaunchContext& context);
void launch_rope(const RopeOp& op, const RopeOp::Arguments& arguments, const LaunchContext& context);

}  // namespace nybble::cuda
