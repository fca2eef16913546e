// Experts that live in host memory, and the caches on the device through which their layers run.
#pragma once

#include <map>
#include <vector>

#include "nybble/ops/fetch_experts.h"
#include "nybble/program/program.h"
#include "nybble/program/program_plan.h"

namespace nybble {

class ExpertCache {
 public:
  // What a layer's weights will be packed for.
  using ActivationsOf = std::function<Activations(const Node&, const MoeOp&)>;

  // Only plans. It takes the last of the body's MoE layers, since DeepSeek-V4's first ones route by a hash,
  // which a cache cannot foresee. Both counts are cut to what the program has.
  ExpertCache(const Program& program, Backend backend, ExpertOffload offload,
              const ActivationsOf& activations_of);

  [[nodiscard]] const OffloadPlan& plan() const { return plan_; }
  // Whether it is the gate and up, or the down weight of an offloaded layer.
  [[nodiscard]] bool holds(WeightId weight) const { return layer_of_.contains(weight); }
  // What it takes on the device, in place of those weights.
  [[nodiscard]] int64_t device_bytes() const;
  // For the layer of `weight`, which would be `resident` if it were not offloaded.
  [[nodiscard]] FetchExpertsOp op(WeightId weight, const MoeOp& resident) const;
  // A weight of the offloaded layer after that of `weight`.
  [[nodiscard]] std::optional<WeightId> next_after(WeightId weight) const;

  // Has `pack` pack one layer at a time on the device, and moves it to the host. Gives each weight as its
  // cache holds it. Call it while device_bytes() are still free.
  using Packer = std::function<PackedWeight(WeightId, Arena&)>;
  std::map<WeightId, PackedWeight> load(Device& device, const Packer& pack);
  [[nodiscard]] FetchExpertsOp::Arguments arguments(WeightId weight, const RouterInput& router) const;
  // Since it was loaded. It waits for the device.
  [[nodiscard]] ExpertTraffic traffic() const;

 private:
  // One expert's share of a layer's gate and up weight, or of its down weight.
  struct Projection {
    std::array<int64_t, 2> packed_bytes = {};
    int64_t bias_bytes = 0;

    bool operator==(const Projection&) const = default;
    [[nodiscard]] int64_t arena_bytes(int64_t experts) const;
  };

  // What layers must have in common to share a cache.
  struct Sizes {
    std::array<Projection, 2> projections = {};
    int64_t routed_experts = 0;
    int64_t shared_experts = 0;
    int64_t router_experts = 0;

    static Sizes of(const Program& program, const Node& node, const MoeOp& op, Backend backend);
    bool operator==(const Sizes&) const = default;
    [[nodiscard]] int64_t record_bytes() const;
    [[nodiscard]] int64_t arena_bytes(int64_t places) const;
  };

  struct Layer {
    std::array<WeightId, 2> weights;
    size_t pool = 0;
    Buffer records = {};
    std::array<PackedWeight, 2> packed = {};
    FetchExpertsOp::Arguments arguments = {};
  };

  // Kernels address only so many experts, so a large cache is several.
  struct Pool {
    int64_t layers = 0;
    int64_t places = 0;
    ExpertTraffic* traffic = nullptr;
  };

  void move_to_host(Layer& layer, Device& device, const Packer& pack) const;
  void place_pool(size_t index, Arena& arena);
  [[nodiscard]] std::array<ExpertPart, FetchExpertsOp::kParts> parts_of(
      const std::array<PackedWeight, 2>& packed) const;

  Sizes sizes_;
  OffloadPlan plan_;
  std::vector<Layer> layers_;
  std::vector<Pool> pools_;
  std::map<WeightId, size_t> layer_of_;
  std::optional<Arena> arena_;
};

}  // namespace nybble
