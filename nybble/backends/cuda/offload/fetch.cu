// One block finds the misses and gives them places. A few blocks then read them from pinned host memory.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/moe/routers.cuh"
#include "nybble/backends/cuda/offload/launchers.h"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

// Half a megabyte in flight, several times what the link holds. The other multiprocessors stay free for the
// layer that computes meanwhile.
constexpr int kCopyBlocks = 16;
constexpr int kCopyThreads = 512;
constexpr int kCopyDepth = 4;

struct Parameters {
  FetchExpertsOp::Arguments arguments;
  ExpertMisses* misses;
  int64_t record_bytes;
  int places;
  int tokens;
  bool copies_shared;
};

struct Tables {
  bool is_chosen[kMostExperts];
  int place_of[kMostExperts];
  int missing[kMostExperts];   // experts, ascending
  int64_t ages[kMostExperts];  // of places: last_use, or kKept
  int warp_misses[kMostExperts / 32];
};

constexpr int64_t kKept = INT64_MAX;

__device__ void mark_choices(const Parameters& parameters, const GeneralRouter& router, Tables& tables) {
  const int top_k = router.plain.top_k;
  for (int token = warp_index(); token < parameters.tokens; token += blockDim.x / 32) {
    const int expert = router.route(token).expert;
    if (lane_index() < top_k && expert != kNoExpert) tables.is_chosen[expert] = true;
  }
}

// Returns how many there are.
__device__ int list_missing(bool misses, Tables& tables) {
  const unsigned lanes = __ballot_sync(kAllLanes, misses);
  if (lane_index() == 0) tables.warp_misses[threadIdx.x / 32] = __popc(lanes);
  __syncthreads();
  const int of_warp = tables.warp_misses[lane_index()];
  const int in_earlier_warps = integer_sum(lane_index() < threadIdx.x / 32 ? of_warp : 0);
  if (misses) tables.missing[in_earlier_warps + __popc(lanes & ((1U << lane_index()) - 1))] = threadIdx.x;
  __syncthreads();
  return integer_sum(of_warp);
}

// How many places are evicted before this thread's.
__device__ int turn_to_go(const Tables& tables, int places) {
  const int64_t own = tables.ages[threadIdx.x];
  int turn = 0;
#pragma unroll 8
  for (int place = 0; place < places; ++place) {
    turn += tables.ages[place] < own + (place < threadIdx.x ? 1 : 0) ? 1 : 0;
  }
  return turn;
}

// A thread stands for one expert, and for one place.
__global__ void __launch_bounds__(kMostExperts, 1)
    place_kernel(const __grid_constant__ Parameters parameters,
                 const __grid_constant__ GeneralRouter router) {
  __shared__ Tables tables;
  const FetchExpertsOp::Arguments& arguments = parameters.arguments;
  const int own = threadIdx.x;
  const int experts = router.routed_experts;
  tables.is_chosen[own] = arguments.ahead && own < experts;
  tables.place_of[own] = kNoExpert;
  __syncthreads();
  ptx::wait_for_previous_kernel();
  if (!arguments.ahead) mark_choices(parameters, router, tables);
  const int64_t now = CachedExpert::kPassing + arguments.traffic->calls + 1;
  __syncthreads();

  tables.ages[own] = kKept;
  if (own < parameters.places) {
    const CachedExpert held = arguments.contents[own];
    const int64_t expert = held.name - arguments.first_name;
    if (expert >= 0 && expert < experts && tables.is_chosen[expert]) {
      tables.place_of[expert] = own;
    } else if (!arguments.ahead || !arguments.precedes(held.name, experts)) {
      tables.ages[own] = held.last_use;
    }
  }
  const int uses = __syncthreads_count(tables.is_chosen[own]);
  const int missing = list_missing(tables.is_chosen[own] && tables.place_of[own] == kNoExpert, tables);

  const int turn = missing > 0 && tables.ages[own] != kKept ? turn_to_go(tables, parameters.places) : missing;
  if (turn < missing) {
    const int expert = tables.missing[turn];
    tables.place_of[expert] = own;
    arguments.contents[own] = {arguments.first_name + expert, CachedExpert::kPassing};
    parameters.misses->experts[turn] = expert;
    parameters.misses->places[turn] = own;
  }
  const int placed = __syncthreads_count(turn < missing);
  if (own == 0) {
    parameters.misses->count = placed;
    arguments.traffic->misses += placed;
  }
  if (arguments.ahead) return;

  if (own == 0) {
    ++arguments.traffic->calls;
    arguments.traffic->uses += uses;
  }
  if (tables.is_chosen[own] && uses <= arguments.share)
    arguments.contents[tables.place_of[own]].last_use = now;
  if (own >= router.plain.experts) return;
  const int held = router.held_expert(own);
  arguments.expert_map[own] = held == kNoExpert ? kNoExpert : tables.place_of[held];
}

// The whole grid.
__device__ void copy_record(const std::byte* record, const FetchExpertsOp::Arguments& arguments, int place) {
  constexpr int kGridThreads = kCopyBlocks * kCopyThreads;
#pragma unroll 1
  for (const ExpertPart& part : arguments.parts) {
    const auto* source = reinterpret_cast<const uint4*>(record);
    auto* target = reinterpret_cast<uint4*>(part.places + place * part.bytes);
    const int64_t chunks = part.bytes / sizeof(uint4);
    for (int64_t first = blockIdx.x * kCopyThreads + threadIdx.x; first < chunks;
         first += kCopyDepth * kGridThreads) {
      uint4 values[kCopyDepth] = {};
#pragma unroll
      for (int index = 0; index < kCopyDepth; ++index) {
        if (first + index * kGridThreads < chunks)
          values[index] = __ldcs(source + first + index * kGridThreads);
      }
#pragma unroll
      for (int index = 0; index < kCopyDepth; ++index) {
        if (first + index * kGridThreads < chunks) target[first + index * kGridThreads] = values[index];
      }
    }
    record += part.bytes;
  }
}

// It writes weights, which other kernels read before they wait and through L1. So it overlaps neither
// neighbour.
__global__ void __launch_bounds__(kCopyThreads) copy_kernel(const __grid_constant__ Parameters parameters) {
  const FetchExpertsOp::Arguments& arguments = parameters.arguments;
  const ExpertMisses& misses = *parameters.misses;
  const int count = misses.count;
#pragma unroll 1
  for (int miss = 0; miss < count; ++miss) {
    copy_record(arguments.records + misses.experts[miss] * parameters.record_bytes, arguments,
                misses.places[miss]);
  }
  if (parameters.copies_shared) copy_record(arguments.shared_record, arguments, parameters.places);
}

}  // namespace

void launch_fetch_experts(const FetchExpertsOp& op, const FetchExpertsOp::Arguments& arguments,
                          const LaunchContext& context) {
  for (const ExpertPart& part : arguments.parts) {
    require(part.bytes % sizeof(uint4) == 0, "fetch_experts: an expert's parts must be multiples of ",
            sizeof(uint4), " bytes, not ", part.bytes);
  }
  const Parameters parameters{arguments,
                              reinterpret_cast<ExpertMisses*>(context.workspace),
                              arguments.record_bytes(),
                              static_cast<int>(op.places),
                              static_cast<int>(arguments.tokens()),
                              op.layer.shared_expert && !arguments.ahead};
  // The layer takes this router too, because it has an expert map. So the two agree on every choice.
  if (arguments.phase != FetchExpertsOp::Phase::kCopy) {
    launch(place_kernel, {dim3(1), kMostExperts}, context, parameters,
           general_router(op.layer, {.router = arguments.router}));
  }
  if (arguments.phase == FetchExpertsOp::Phase::kPlace) return;
  launch(copy_kernel, {.blocks = dim3(kCopyBlocks), .threads = kCopyThreads, .starts_early = false}, context,
         parameters);
}

}  // namespace nybble::cuda
