#include "nybble/program/expert_cache.h"

#include <algorithm>

#include "nybble/backends/backends.h"
#include "nybble/layers/with_activations.h"

namespace nybble {
namespace {

// A GPU's MoE kernels take 1024 experts, and the last may be the shared one.
constexpr int64_t kMostPlaces = 1023;

template <class Element>
int64_t footprint(int64_t count) {
  return Arena::footprint(count * int64_t{sizeof(Element)});
}

template <class Element>
Element* take(Arena& arena, int64_t count) {
  return reinterpret_cast<Element*>(arena.take(count * int64_t{sizeof(Element)}));
}

}  // namespace

int64_t ExpertCache::Projection::arena_bytes(int64_t experts) const {
  return Arena::footprint(experts * (packed_bytes[0] + packed_bytes[1])) +
         Arena::footprint(experts * bias_bytes);
}

ExpertCache::Sizes ExpertCache::Sizes::of(const Program& program, const Node& node, const MoeOp& op,
                                          Backend backend) {
  Sizes sizes{.routed_experts = op.routed_experts(),
              .shared_experts = op.experts() - op.routed_experts(),
              .router_experts = op.router_experts()};
  for (size_t index = 0; index < 2; ++index) {
    const WeightStack& stack = program[node.uses.weights[index]].stack;
    sizes.projections[index] = {packed_expert_bytes(backend, index == 0 ? op.gate_up : op.down),
                                std::ssize(stack.bias) / stack.experts * int64_t{sizeof(float)}};
  }
  return sizes;
}

int64_t ExpertCache::Sizes::record_bytes() const {
  int64_t bytes = 0;
  for (const Projection& each : projections)
    bytes += each.packed_bytes[0] + each.packed_bytes[1] + each.bias_bytes;
  return bytes;
}

int64_t ExpertCache::Sizes::arena_bytes(int64_t places) const {
  return projections[0].arena_bytes(places + shared_experts) +
         projections[1].arena_bytes(places + shared_experts);
}

ExpertCache::ExpertCache(const Program& program, Backend backend, ExpertOffload offload,
                         const ActivationsOf& activations_of) {
  if (offload.layers == 0) return;
  for (auto node = program.body.rbegin(); node != program.body.rend(); ++node) {
    if (node->as<MoeOp>() == nullptr) continue;
    const MoeOp op = node->as<MoeOp>()->op({program.weights});
    const Sizes sizes = Sizes::of(program, *node, with_activations(op, activations_of(*node, op)), backend);
    if (plan_.possible_layers == 0) sizes_ = sizes;
    if (sizes == sizes_ && ++plan_.possible_layers <= offload.layers)
      layers_.insert(layers_.begin(), {.weights = {node->uses.weights[0], node->uses.weights[1]}});
  }
  require(!layers_.empty(), "offload_experts needs a model with experts");

  const int64_t layers = std::ssize(layers_);
  const int64_t experts = sizes_.routed_experts;
  const int64_t places = std::clamp(offload.cached_experts, experts, layers * experts);
  pools_.resize(std::min(ceil_div(places, kMostPlaces), places / experts));
  for (size_t index = 0; Layer & layer : layers_) {
    layer.pool = index * pools_.size() / layers_.size();
    ++pools_[layer.pool].layers;
    for (const WeightId weight : layer.weights) layer_of_[weight] = index;
    ++index;
  }
  // Each holds one layer, and they share the rest by their other layers.
  const int64_t spare_places = places - std::ssize(pools_) * experts;
  const int64_t other_layers = std::max<int64_t>(layers - std::ssize(pools_), 1);
  for (Pool& pool : pools_) {
    pool.places =
        std::min(experts + spare_places * (pool.layers - 1) / other_layers, std::max(kMostPlaces, experts));
    plan_.cached_experts += pool.places;
  }
  plan_.layers = layers;
  plan_.experts_per_layer = experts;
  plan_.expert_bytes = sizes_.record_bytes();
}

int64_t ExpertCache::device_bytes() const {
  int64_t bytes = 0;
  for (const Pool& pool : pools_) {
    bytes += sizes_.arena_bytes(pool.places) + footprint<CachedExpert>(pool.places) +
             footprint<ExpertTraffic>(1) + footprint<int32_t>(sizes_.router_experts) +
             pool.layers * Arena::footprint(sizes_.shared_experts * sizes_.record_bytes());
  }
  return bytes;
}

FetchExpertsOp ExpertCache::op(WeightId weight, const MoeOp& resident) const {
  const Pool& pool = pools_[layers_[layer_of_.at(weight)].pool];
  return {resident, pool.places, pool.layers};
}

std::optional<WeightId> ExpertCache::next_after(WeightId weight) const {
  const size_t next = layer_of_.at(weight) + 1;
  return next < layers_.size() ? std::optional(layers_[next].weights.front()) : std::nullopt;
}

std::map<WeightId, PackedWeight> ExpertCache::load(Device& device, const Packer& pack) {
  if (layers_.empty()) return {};
  for (Layer& layer : layers_) move_to_host(layer, device, pack);
  arena_.emplace(device, device_bytes(), "the cache of experts");
  for (size_t pool = 0; pool < pools_.size(); ++pool) place_pool(pool, *arena_);
  std::map<WeightId, PackedWeight> weights;
  for (const Layer& layer : layers_) {
    for (size_t index = 0; index < 2; ++index) weights[layer.weights[index]] = layer.packed[index];
  }
  return weights;
}

void ExpertCache::move_to_host(Layer& layer, Device& device, const Packer& pack) const {
  const int64_t experts = sizes_.routed_experts + sizes_.shared_experts;
  const int64_t record_bytes = sizes_.record_bytes();
  Arena arena(device, sizes_.arena_bytes(sizes_.routed_experts), "packing a layer's experts");
  layer.packed = {pack(layer.weights[0], arena), pack(layer.weights[1], arena)};
  layer.records = device.allocate_staging(experts * record_bytes);
  std::byte* target = layer.records.get();
  for (const ExpertPart& part : parts_of(layer.packed)) {
    if (part.bytes > 0)
      device.queue_copy({target, part.places, part.bytes, experts, record_bytes, part.bytes});
    target += part.bytes;
  }
  device.synchronize();
}

void ExpertCache::place_pool(size_t index, Arena& arena) {
  Pool& pool = pools_[index];
  const int64_t experts = pool.places + sizes_.shared_experts;
  std::array<std::byte*, 2> data = {};
  std::array<const float*, 2> biases = {};
  for (size_t side = 0; const Projection& projection : sizes_.projections) {
    data[side] = arena.take(experts * (projection.packed_bytes[0] + projection.packed_bytes[1]));
    if (projection.bias_bytes > 0)
      biases[side] = reinterpret_cast<float*>(arena.take(experts * projection.bias_bytes));
    ++side;
  }
  pool.traffic = take<ExpertTraffic>(arena, 1);
  FetchExpertsOp::Arguments common{.share = pool.places / pool.layers,
                                   .contents = take<CachedExpert>(arena, pool.places),
                                   .traffic = pool.traffic,
                                   .expert_map = take<int32_t>(arena, sizes_.router_experts)};
  for (Layer& layer : layers_) {
    if (layer.pool != index) continue;
    for (size_t side = 0; side < 2; ++side) {
      layer.packed[side].shape.experts = experts;
      layer.packed[side].data = data[side];
      layer.packed[side].bias = biases[side];
    }
    layer.arguments = common;
    layer.arguments.parts = parts_of(layer.packed);
    layer.arguments.records = layer.records.get();
    layer.arguments.shared_record =
        arena.store<std::byte>({layer.records.get() + sizes_.routed_experts * sizes_.record_bytes(),
                                static_cast<size_t>(sizes_.shared_experts * sizes_.record_bytes())});
    common.first_name += sizes_.routed_experts;
  }
}

std::array<ExpertPart, FetchExpertsOp::kParts> ExpertCache::parts_of(
    const std::array<PackedWeight, 2>& packed) const {
  std::array<ExpertPart, FetchExpertsOp::kParts> parts;
  for (size_t side = 0; side < 2; ++side) {
    const PackedWeight& weight = packed[side];
    const auto [first, second] = sizes_.projections[side].packed_bytes;
    parts[3 * side] = {weight.data, first};
    parts[3 * side + 1] = {weight.data + weight.shape.experts * first, second};
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): only the cache writes biases
    parts[3 * side + 2] = {reinterpret_cast<std::byte*>(const_cast<float*>(weight.bias)),
                           sizes_.projections[side].bias_bytes};
  }
  return parts;
}

FetchExpertsOp::Arguments ExpertCache::arguments(WeightId weight, const RouterInput& router) const {
  FetchExpertsOp::Arguments arguments = layers_[layer_of_.at(weight)].arguments;
  arguments.router = router;
  return arguments;
}

ExpertTraffic ExpertCache::traffic() const {
  ExpertTraffic all;
  if (!arena_) return all;
  for (const Pool& pool : pools_) {
    ExpertTraffic own;
    arena_->device().download(&own, pool.traffic, sizeof(own));
    all = {all.calls + own.calls, all.uses + own.uses, all.misses + own.misses};
  }
  return all;
}

}  // namespace nybble
