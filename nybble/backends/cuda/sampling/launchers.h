// Plain C++, shared by planner and launcher.
#pragma once

#include "nybble/ops/drafting.h"
#include "nybble/ops/sample.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

constexpr int kLogitsPerChunk = 256;  // which one warp reads

// What the first sampling kernel finds in one chunk of a row.
struct ChunkSummary {
  uint64_t winner;   // of the unfiltered draw: its score's ordered key, then its id, inverted
  uint32_t largest;  // the largest logit's ordered key, with NaN counted as +infinity
};

inline int64_t sample_workspace_bytes(const SampleOp& op, int64_t tokens) {
  return tokens * ceil_div(op.vocabulary, kLogitsPerChunk) * int64_t{sizeof(ChunkSummary)};
}

void launch_sample(const SampleOp& op, const SampleOp::Arguments& arguments, const LaunchContext& context);
void launch_accept(const AcceptOp& op, const AcceptOp::Arguments& arguments, const LaunchContext& context);
void launch_gather(const GatherOp& op, const GatherOp::Arguments& arguments, const LaunchContext& context);

}  // namespace nybble::cuda
