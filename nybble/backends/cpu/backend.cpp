#include "nybble/backends/cpu/backend.h"

#include <cpuid.h>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/backends/cpu/weights.h"
#include "nybble/backends/host/drafting.h"
#include "nybble/backends/host/fetch_experts.h"
#include "nybble/backends/host/host_device.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

class CpuDevice final : public host::HostDevice {
 public:
  CpuDevice()
      : HostDevice({.name = has_avx512_vnni() ? "CPU with AVX2 and AVX-512 VNNI" : "CPU with AVX2",
                    .backend = Backend::kCpu,
                    .features = {Feature::kAvx2},
                    .bytes_per_second = 40e9,
                    .flops_per_second = 100e9 * thread_count()}) {}

 private:
  void pack_row(const WeightMatrix& source, int64_t source_row, const PackedWeight& target, int64_t expert,
                int64_t row) const override {
    cpu::pack_row(source, source_row, target, expert, row);
  }

  uint64_t read_memory(const std::byte* memory, int64_t bytes) const override {
    return cpu::read_memory(memory, bytes);
  }

  [[nodiscard]] double run_arithmetic() const override {
    return has_avx512_vnni() ? avx512::run_int8_products() : run_int8_products();
  }
};

// Not every compiler's __builtin_cpu_supports knows this one.
bool has_f16c() {
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
}

}  // namespace

void add_kernels(Catalogue& catalogue) {
  catalogue.add(embedding_kernel());
  catalogue.add(add_norm_kernel());
  catalogue.add(linear_kernel());
  catalogue.add(rope_kernel());
  catalogue.add(attention_kernel());
  catalogue.add(delta_rule_kernel());
  catalogue.add(latent_store_kernel());
  catalogue.add(select_entries_kernel());
  catalogue.add(latent_attention_kernel());
  catalogue.add(moe_kernel());
  add_streaming_kernel<FetchExpertsOp>(
      catalogue, "avx2_fetch_experts",
      [](const auto& op, const auto& arguments, const auto&) { host::fetch_experts(op, arguments); });
  add_streaming_kernel<JoinOp>(catalogue, "avx2_join", launch_join);
  catalogue.add(sample_kernel());
  add_streaming_kernel<AcceptOp>(
      catalogue, "avx2_accept",
      [](const auto&, const auto& arguments, const auto&) { host::accept(arguments); });
  add_streaming_kernel<GatherOp>(
      catalogue, "avx2_gather",
      [](const auto&, const auto& arguments, const auto&) { host::gather(arguments); });
  add_mhc_kernels(catalogue);
  add_quantize_kernels(catalogue);
}

std::optional<std::string> why_unavailable() {
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) return std::nullopt;
  return "the CPU back end needs a processor with AVX2, FMA and F16C; the slow 'reference' device runs "
         "anywhere";
}

bool has_avx512_vnni() { return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"); }

std::unique_ptr<Device> open_device() {
  if (const auto reason = why_unavailable()) fail(*reason);
  return std::make_unique<CpuDevice>();
}

}  // namespace nybble::cpu
