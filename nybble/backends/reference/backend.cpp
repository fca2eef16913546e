#include "nybble/backends/reference/backend.h"

#include <array>
#include <functional>
#include <numeric>
#include <type_traits>

#include "nybble/backends/host/host_device.h"
#include "nybble/backends/reference/operations.h"
#include "nybble/backends/reference/weights.h"

namespace nybble::reference {
namespace {

class ReferenceDevice final : public host::HostDevice {
 public:
  ReferenceDevice()
      : HostDevice({.name = "reference",
                    .backend = Backend::kReference,
                    .bytes_per_second = 1e9,
                    .flops_per_second = 1e9}) {}

 private:
  void pack_row(const WeightMatrix& source, int64_t source_row, const PackedWeight& target, int64_t expert,
                int64_t row) const override {
    reference::pack_row(source, source_row, target, expert, row);
  }

  uint64_t read_memory(const std::byte* memory, int64_t bytes) const override {
    const auto* words = reinterpret_cast<const uint64_t*>(memory);
    return std::reduce(words, words + bytes / 8, uint64_t{0}, std::bit_xor{});
  }

  [[nodiscard]] double run_arithmetic() const override {
    constexpr int kSteps = 1 << 18;
    std::array<double, 24> chains{};  // enough independent ones to hide the arithmetic's latency
    std::iota(chains.begin(), chains.end(), 1);
    for (int step = 0; step < kSteps; ++step) {
      for (double& chain : chains) chain = chain * 0.999 + 0.5;
    }
    [[maybe_unused]] const volatile double kept = std::reduce(chains.begin(), chains.end());
    return 2.0 * kSteps * chains.size();
  }
};

template <class Op>
Assessment assess(const Op& op, int64_t /*tokens*/, const DeviceDescription& /*device*/) {
  Activations activations = Activations::kAsGiven;
  if constexpr (std::is_same_v<Op, MoeOp>) activations = op.activations();
  if constexpr (std::is_same_v<Op, LinearOp>) activations = op.weight.activations;
  if (activations == Activations::kAsGiven) return {.precision = "float64"};
  return {.precision = activations == Activations::kFp8 ? "FP8 activations, float64 sums"
                                                        : "block-scaled activations, float64 sums",
          .quantizes_activations = true};
}

template <class Op>
void add(Catalogue& catalogue, std::string_view name) {
  catalogue.add(Kernel<Op>{.name = name,
                           .backend = Backend::kReference,
                           .assess = assess<Op>,
                           .launch = [](const Op& op, const typename Op::Arguments& arguments,
                                        const LaunchContext&) { run(op, arguments); }});
}

}  // namespace

void add_kernels(Catalogue& catalogue) {
  add<EmbeddingOp>(catalogue, "reference_embedding");
  add<AddNormOp>(catalogue, "reference_add_norm");
  add<JoinOp>(catalogue, "reference_join");
  add<LinearOp>(catalogue, "reference_linear");
  add<RopeOp>(catalogue, "reference_rope");
  add<AttentionOp>(catalogue, "reference_attention");
  add<DeltaRuleOp>(catalogue, "reference_delta_rule");
  add<LatentStoreOp>(catalogue, "reference_latent_store");
  add<SelectEntriesOp>(catalogue, "reference_select_entries");
  add<LatentAttentionOp>(catalogue, "reference_latent_attention");
  add<MoeOp>(catalogue, "reference_moe");
  add<FetchExpertsOp>(catalogue, "reference_fetch_experts");
  add<SampleOp>(catalogue, "reference_sample");
  add<AcceptOp>(catalogue, "reference_accept");
  add<GatherOp>(catalogue, "reference_gather");
  add<MhcPreOp>(catalogue, "reference_mhc_pre");
  add<MhcPostOp>(catalogue, "reference_mhc_post");
  add<MhcPostPreOp>(catalogue, "reference_mhc_post_pre");
  add<MhcHeadOp>(catalogue, "reference_mhc_head");
  add<MhcSinkhornOp>(catalogue, "reference_mhc_sinkhorn");
  add<SiluAndMulOp>(catalogue, "reference_silu_and_mul");
  add<QuantizeOp>(catalogue, "reference_quantize");
  add<DequantizeOp>(catalogue, "reference_dequantize");
}

std::unique_ptr<Device> open_device() { return std::make_unique<ReferenceDevice>(); }

}  // namespace nybble::reference
