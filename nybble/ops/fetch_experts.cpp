#include "nybble/ops/fetch_experts.h"

#include "nybble/ops/checker.h"

namespace nybble {

int64_t FetchExpertsOp::Arguments::record_bytes() const {
  int64_t bytes = 0;
  for (const ExpertPart& part : parts) bytes += part.bytes;
  return bytes;
}

MoeOp FetchExpertsOp::cached_layer() const {
  MoeOp cached = layer;
  cached.gate_up.experts = cached.down.experts = places + (layer.shared_expert ? 1 : 0);
  cached.expert_map_size = layer.router_experts();
  return cached;
}

bool FetchExpertsOp::streams(int64_t tokens) const {
  constexpr int64_t kFewestTokens = 512;
  constexpr int64_t kTokensForEachExpert = 32;  // on average; real routing is far from even
  return tokens >= kFewestTokens && tokens * layer.top_k >= kTokensForEachExpert * layer.router_experts();
}

double FetchExpertsOp::expected_misses(int64_t tokens) const {
  const double cached = static_cast<double>(places) / static_cast<double>(layers * layer.routed_experts());
  return (layer.expected_experts(tokens) - (layer.shared_expert ? 1 : 0)) * std::max(0.0, 1 - cached);
}

int64_t FetchExpertsOp::bytes(int64_t tokens) const {
  return 2 * std::llround(layer.expected_experts(tokens)) * layer.bytes_per_expert();
}

std::string FetchExpertsOp::describe() const {
  return concat(layer.describe(), ", into ", places, " places");
}

void FetchExpertsOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const Checker check(kName, device);
  check.that(places >= layer.routed_experts(), "a cache of ", places, " places cannot hold a layer's ",
             layer.routed_experts(), " experts");
  check.matrix("router_logits", arguments.router.values, arguments.tokens(), layer.router_experts(),
               DType::kFloat32);
  check.that(arguments.first_name > 0, "the name 0 stands for an empty place");
  check.pointer("records", arguments.records);
  if (layer.shared_expert) check.pointer("shared_record", arguments.shared_record);
  for (const ExpertPart& part : arguments.parts) {
    if (part.bytes > 0) check.pointer("a part's places", part.places);
  }
  check.pointer("contents", arguments.contents);
  check.pointer("traffic", arguments.traffic);
  check.pointer("expert_map", arguments.expert_map);
}

}  // namespace nybble
