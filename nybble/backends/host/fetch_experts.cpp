#include "nybble/backends/host/fetch_experts.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "nybble/backends/host/routing.h"

namespace nybble::host {
namespace {

// By their indices in the layer's own weights, ascending.
std::vector<int32_t> chosen_experts(const MoeOp& layer, const RouterInput& router) {
  std::vector<int32_t> chosen;
  std::vector<ExpertChoice> slots(layer.slots());
  for (int64_t token = 0; token < router.values.rows; ++token) {
    fill_slots(layer, router, token, slots.data());
    for (const ExpertChoice& slot : std::span(slots).first(layer.top_k)) {
      if (slot.expert != kNoExpert) chosen.push_back(slot.expert);
    }
  }
  std::ranges::sort(chosen);
  chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
  return chosen;
}

std::vector<int32_t> all_experts(const MoeOp& layer) {
  std::vector<int32_t> experts(layer.routed_experts());
  std::iota(experts.begin(), experts.end(), 0);
  return experts;
}

void copy_record(const std::byte* record, std::span<const ExpertPart> parts, int64_t place) {
  for (const ExpertPart& part : parts) {
    std::copy_n(record, part.bytes, part.places + place * part.bytes);
    record += part.bytes;
  }
}

}  // namespace

void fetch_experts(const FetchExpertsOp& op, const FetchExpertsOp::Arguments& arguments) {
  if (arguments.phase == FetchExpertsOp::Phase::kPlace) return;  // the copy then does both
  const std::vector<int32_t> chosen =
      arguments.ahead ? all_experts(op.layer) : chosen_experts(op.layer, arguments.router);
  const std::span<CachedExpert> contents(arguments.contents, op.places);
  std::vector<int32_t> place_of(op.layer.routed_experts(), kNoExpert);
  std::vector<int32_t> unused;
  for (int32_t place = 0; place < op.places; ++place) {
    const int64_t expert = contents[place].name - arguments.first_name;
    if (std::ranges::binary_search(chosen, expert)) {
      place_of[expert] = place;
    } else if (!arguments.ahead || !arguments.precedes(contents[place].name, op.layer.routed_experts())) {
      unused.push_back(place);
    }
  }
  std::ranges::stable_sort(unused, {}, [&](int32_t place) { return contents[place].last_use; });

  ExpertTraffic& traffic = *arguments.traffic;
  auto victim = unused.begin();
  for (const int32_t expert : chosen) {
    if (place_of[expert] == kNoExpert && victim != unused.end()) {
      place_of[expert] = *victim++;
      contents[place_of[expert]] = {arguments.first_name + expert, CachedExpert::kPassing};
      copy_record(arguments.records + expert * arguments.record_bytes(), arguments.parts, place_of[expert]);
      ++traffic.misses;
    }
  }
  if (arguments.ahead) return;

  const int64_t now = CachedExpert::kPassing + ++traffic.calls;
  traffic.uses += std::ssize(chosen);
  if (std::ssize(chosen) <= arguments.share) {
    for (const int32_t expert : chosen) contents[place_of[expert]].last_use = now;
  }
  if (op.layer.shared_expert) copy_record(arguments.shared_record, arguments.parts, op.places);

  for (int32_t expert = 0; expert < op.layer.router_experts(); ++expert) {
    const int32_t held = held_expert(op.layer, arguments.router.expert_map, expert);
    arguments.expert_map[expert] = held == kNoExpert ? kNoExpert : place_of[held];
  }
}

}  // namespace nybble::host
