#include "nybble/engine/memory_budget.h"

#include <algorithm>

#include "nybble/core/byte_size.h"
#include "nybble/core/error.h"

namespace nybble {
namespace {

// Other programs share the host's memory, so its cache grows past this only to hold one whole request.
constexpr int64_t kHostCacheTokens = 1 << 15;
// The prefix cache is of use even when few requests run at once.
constexpr int64_t kCachedRequests = 64;
// A conversation that runs keeps one snapshot of its slot in its prompt, and one in its reply.
constexpr int64_t kSnapshotsForEachSequence = 2;
// Snapshots soon touch every slot that they may, so on a host they get at most this much.
constexpr int64_t kHostSnapshotBytes = int64_t{2} << 30;
// For what no plan counts: the page table, graphs, and the kernels' code as the driver loads it.
constexpr int64_t kReservedBytes = 512 << 20;
// The host lives in an integrated GPU's memory, and allocations fail before all that it calls available is
// gone.
constexpr int64_t kReservedForHostBytes = int64_t{4} << 30;

int64_t reserved_bytes(const DeviceDescription& device, int64_t free_bytes) {
  if (device.integrated) return std::min({kReservedForHostBytes, device.memory_bytes / 4, free_bytes});
  return std::min(kReservedBytes, free_bytes / 10);
}

// Slots get half of the room: less if an explicit max_model_len needs more than the other half, and more if
// their sequences could not fill it.
int64_t slots_that_fit(const StateLayout& layout, int64_t room, int64_t request_tokens,
                       const EngineOptions& options) {
  const int64_t request_bytes = layout.pages_for(request_tokens) * layout.tables().front().page_bytes;
  const int64_t slot_bytes = layout.slot_bytes();
  room -= kUnpooledSlots * slot_bytes;
  int64_t slots = std::max(room / 2 / slot_bytes, room / (layout.bytes_per_sequence() + request_bytes));
  if (options.max_model_len) slots = std::min(slots, (room - request_bytes) / slot_bytes);
  return std::max<int64_t>(slots, 1);
}

// Beside compressed rows, one sequence's windows outweigh thousands of tokens of context, and a step's
// outweigh a million.
class WindowBudget {
 public:
  WindowBudget(const StateLayout& layout, int64_t room, int64_t request_tokens)
      : layout_(&layout), room_(room), request_pages_(layout.pages_for(request_tokens)) {}

  [[nodiscard]] StateLoad cut_to_fit(StateLoad load) const {
    while (should_halve_step(load)) load.step_tokens /= 2;
    load.sequences = std::min(load.sequences, load.step_tokens);
    // A few are worth more than the last of a long context.
    constexpr int64_t kFewestSequences = 4;
    while (load.sequences + load.cached_prefixes > 2 * kFewestSequences && !fits(load)) {
      const bool has_spare_prefixes = load.cached_prefixes > std::max(load.sequences / 4, kFewestSequences);
      --(has_spare_prefixes ? load.cached_prefixes : load.sequences);
    }
    return load;
  }

 private:
  // A long step gains little, so it gives way to sequences. A short one gives way only to the first request.
  [[nodiscard]] bool should_halve_step(const StateLoad& load) const {
    constexpr int64_t kLongStep = 2048;
    constexpr int64_t kShortestStep = 512;
    if (step_bytes(load) <= room_ / 4) return false;
    if (load.step_tokens >= 2 * kLongStep && !fits(load)) return true;
    return load.step_tokens >= 2 * kShortestStep && step_bytes(load) + request_bytes() > room_;
  }

  // Sequences' windows get half of what one step and one whole request leave, or more if their contexts could
  // not fill the other half.
  [[nodiscard]] bool fits(const StateLoad& load) const {
    const int64_t windows = window_bytes(load, requests(load));
    return windows + requests(load) * request_bytes() <= room_ ||
           windows - step_bytes(load) <= (room_ - step_bytes(load) - request_bytes()) / 2;
  }

  static int64_t requests(const StateLoad& load) { return std::max(load.sequences, load.cached_prefixes); }
  [[nodiscard]] int64_t request_bytes() const {
    return request_pages_ * layout_->tables().front().page_bytes;
  }
  [[nodiscard]] int64_t step_bytes(const StateLoad& load) const {
    return window_bytes({.step_tokens = load.step_tokens}, requests(load));
  }
  [[nodiscard]] int64_t window_bytes(const StateLoad& load, int64_t requests) const {
    return layout_->bytes(layout_->capacity(requests * request_pages_, load)) - requests * request_bytes();
  }

  const StateLayout* layout_;
  int64_t room_;
  int64_t request_pages_;
};

int64_t room_for_state(const ProgramPlan& plan, int64_t usable) {
  return std::max<int64_t>(usable - plan.weight_bytes - plan.activation_bytes, 0);
}

// Where slots are short, snapshots get a quarter of them. They also use any that no sequence holds.
StateLoad load_that_fits(const ProgramPlan& plan, int64_t room, int64_t max_positions,
                         const EngineOptions& options, const DeviceDescription& device) {
  const StateLayout& layout = plan.state;
  const StepLimits limits = step_limits(options, device);
  StateLoad load{limits.sequences, std::min(limits.tokens, plan.step_tokens),
                 options.enable_prefix_caching ? kCachedRequests : 0};
  const int64_t request_tokens = std::min(options.max_model_len.value_or(max_positions), kLongestRequest);
  if (layout.is_compressed()) return WindowBudget(layout, room, request_tokens).cut_to_fit(load);
  if (layout.slot_bytes() == 0) return load;
  const int64_t slots = slots_that_fit(layout, room, request_tokens, options);
  if (options.enable_prefix_caching) {
    int64_t wanted = kCachedRequests + kSnapshotsForEachSequence * load.sequences;
    if (device.backend != Backend::kCuda) wanted = std::min(wanted, kHostSnapshotBytes / layout.slot_bytes());
    load.cached_prefixes = std::min(wanted, std::max(slots / 4, slots - load.sequences));
  }
  load.sequences = std::min(load.sequences, slots - load.cached_prefixes);
  return load;
}

// Of the first table, with what the other pools then take.
int64_t pages_that_fit(const StateLayout& layout, const StateLoad& load, int64_t room) {
  int64_t pages = 0;
  for (int64_t step = layout.pages_for(kLongestRequest); step > 0; step /= 2) {
    if (layout.bytes(layout.least_capacity(pages + step, load)) <= room) pages += step;
  }
  return std::min(pages, layout.pages_for(kLongestRequest));
}

}  // namespace

std::optional<std::string> MemoryBudget::note() const {
  std::optional<std::string> all;
  for (const std::string& warning : warnings) all = all ? concat(*all, "; ", warning) : warning;
  return all;
}

int64_t usable_bytes(const EngineOptions& options, int64_t free_bytes, const DeviceDescription& device) {
  const auto share = static_cast<int64_t>(options.gpu_memory_utilization * static_cast<double>(free_bytes));
  return std::min(share, free_bytes - reserved_bytes(device, free_bytes));
}

int64_t step_that_fits(const ProgramPlan& plan, int64_t max_positions, const EngineOptions& options,
                       const DeviceDescription& device, int64_t free_bytes) {
  const int64_t room = room_for_state(plan, usable_bytes(options, free_bytes, device));
  return load_that_fits(plan, room, max_positions, options, device).step_tokens;
}

int64_t excess_weight_bytes(const ProgramPlan& plan, int64_t max_positions, const EngineOptions& options,
                            const DeviceDescription& device, int64_t free_bytes) {
  const auto holds = [&](int64_t room, int64_t tokens) {
    const StateLoad load = load_that_fits(plan, room, max_positions, options, device);
    return pages_that_fit(plan.state, load, room) >= plan.state.pages_for(std::min(tokens, kLongestRequest));
  };
  const int64_t usable = usable_bytes(options, free_bytes, device);
  const int64_t left = usable - plan.weight_bytes - plan.activation_bytes;
  if (left > 0 && holds(left, options.max_model_len.value_or(max_positions))) return 0;
  // One increment is to spare, for the cache's own tables and workspace.
  const int64_t increment = usable / 64 + 1;
  int64_t room = usable / 8;
  while (room < usable && !holds(room - increment, options.max_model_len.value_or(1))) room += increment;
  return room - left;
}

MemoryBudget budget_memory(const ProgramPlan& plan, int64_t max_positions, const EngineOptions& options,
                           const DeviceDescription& device, int64_t free_bytes) {
  const int64_t usable = usable_bytes(options, free_bytes, device);
  const StateLayout& layout = plan.state;
  const int64_t room = room_for_state(plan, usable);
  const StepLimits limits = step_limits(options, device);
  const StateLoad load = load_that_fits(plan, room, max_positions, options, device);
  const int64_t most_pages = pages_that_fit(layout, load, room);
  const int64_t tokens_that_fit = most_pages * layout.page_tokens();

  const int64_t least_tokens = options.max_model_len.value_or(std::min<int64_t>(kPageTokens, max_positions));
  if (least_tokens > tokens_that_fit) {
    const int64_t least_pages = layout.pages_for(std::min(least_tokens, kLongestRequest));
    fail("not enough memory on ", device.name, ": the weights need ", describe_bytes(plan.weight_bytes),
         ", activations ", describe_bytes(plan.activation_bytes), " and a KV cache of ", least_tokens,
         " tokens ", describe_bytes(layout.bytes(layout.least_capacity(least_pages, load))), ", but only ",
         describe_bytes(usable), " may be used (gpu_memory_utilization ", options.gpu_memory_utilization,
         " of ", describe_bytes(free_bytes), " free",
         device.integrated
             ? concat(", leaving the host at least ", describe_bytes(reserved_bytes(device, free_bytes)))
             : "",
         ")", tokens_that_fit > 0 ? concat("; max_model_len can be at most ", tokens_that_fit) : "");
  }

  const int64_t wanted = options.max_model_len.value_or(max_positions);
  int64_t pages = options.num_gpu_blocks_override.value_or(most_pages);
  require(pages <= most_pages, "num_gpu_blocks_override is ", pages, ", but only ", most_pages,
          " KV pages fit in the memory of ", device.name);
  MemoryBudget budget{.max_model_len = std::min(wanted, pages * layout.page_tokens()),
                      .sequences = load.sequences,
                      .step_tokens = load.step_tokens};
  if (budget.max_model_len < wanted && options.num_gpu_blocks_override) {
    const std::string cause =
        concat("num_gpu_blocks_override gives a KV cache of ", budget.max_model_len, " tokens");
    require(!options.max_model_len, "max_model_len is ", wanted, ", but ", cause);
    budget.warnings.push_back(
        concat("max_model_len is less than the model's ", wanted, " tokens, because ", cause));
  } else if (budget.max_model_len < wanted) {
    budget.warnings.push_back(concat("max_model_len is ", budget.max_model_len, " instead of the model's ",
                                     wanted, " tokens, because only ", describe_bytes(room),
                                     " is left for the KV cache"));
  }
  if (load.step_tokens < limits.shared_tokens()) {
    budget.warnings.push_back(concat("max_num_batched_tokens is ", load.step_tokens, " instead of ",
                                     limits.shared_tokens(),
                                     ", because a step's windows would leave too little for the requests"));
  }
  if (load.sequences < limits.sequences) {
    budget.warnings.push_back(
        concat("max_num_seqs is ", load.sequences, " instead of ", limits.sequences, ", because each keeps ",
               layout.is_compressed() ? describe_bytes(layout.bytes_per_sequence()) + " of windows"
                                      : describe_bytes(layout.slot_bytes()) + " of recurrent state"));
  }
  if (!options.num_gpu_blocks_override) {
    const int64_t request_pages = layout.pages_for(budget.max_model_len);
    pages = std::min(pages, request_pages * std::max(load.sequences, load.cached_prefixes));
    if (device.backend != Backend::kCuda)
      pages = std::min(pages, std::max(request_pages, layout.pages_for(kHostCacheTokens)));
  }
  budget.capacity = layout.capacity(pages, load);
  if (layout.pools_pages()) {
    int64_t& window_pages = budget.capacity.pages[1];
    window_pages = std::min(window_pages, room / layout.tables().front().page_bytes - pages);
  }
  return budget;
}

}  // namespace nybble
