// Filling a cache of experts from host memory. Plain C++, shared by planner and launchers.
#pragma once

#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/ops/fetch_experts.h"

namespace nybble::cuda {

// The workspace: what the first kernel leaves for the second to copy.
struct ExpertMisses {
  int32_t count;
  int32_t experts[kMostExperts];
  int32_t places[kMostExperts];
};
static_assert(sizeof(ExpertMisses) <= FetchExpertsOp::kMostWorkspaceBytes);

void launch_fetch_experts(const FetchExpertsOp& op, const FetchExpertsOp::Arguments& arguments,
                          const LaunchContext& context);

}  // namespace nybble::cuda
