#pragma once

#include "nybble/plan/catalogue.h"

namespace nybble::cpu {

inline void assess_activations(const WeightShape& shape, Assessment& assessment) {
  assessment.reject_unless(shape.activations != Activations::kFp8, "FP8 activations need a Hopper GPU");
  assessment.reject_unless(!is_native_fp4(shape.activations),
                           "native FP4 products need an sm_120 or sm_121 GPU");
}

Kernel<EmbeddingOp> embedding_kernel();
Kernel<AddNormOp> add_norm_kernel();
Kernel<LinearOp> linear_kernel();
Kernel<RopeOp> rope_kernel();
Kernel<AttentionOp> attention_kernel();
Kernel<DeltaRuleOp> delta_rule_kernel();
Kernel<LatentStoreOp> latent_store_kernel();
Kernel<SelectEntriesOp> select_entries_kernel();
Kernel<LatentAttentionOp> latent_attention_kernel();
Kernel<MoeOp> moe_kernel();
Kernel<SampleOp> sample_kernel();

void launch_add_norm(const AddNormOp& op, const AddNormOp::Arguments& arguments,
                     const LaunchContext& context);
void launch_join(const JoinOp& op, const JoinOp::Arguments& arguments, const LaunchContext& context);
void launch_rope(const RopeOp& op, const RopeOp::Arguments& arguments, const LaunchContext& context);

void add_mhc_kernels(Catalogue& catalogue);
void add_quantize_kernels(Catalogue& catalogue);

// Adds a float32 kernel that takes any problem, and whose cost is the memory that it passes over.
template <class Op>
void add_streaming_kernel(Catalogue& catalogue, std::string_view name, decltype(Kernel<Op>::launch) launch) {
  const auto assess = [](const Op& op, int64_t tokens, const DeviceDescription& device) {
    return Assessment{.microseconds = roofline_microseconds(device, static_cast<double>(op.bytes(tokens)), 0),
                      .precision = "float32"};
  };
  catalogue.add(Kernel<Op>{name, Backend::kCpu, {Feature::kAvx2}, assess, launch});
}

// How many items of `elements` elements make a task that is worth handing to another thread.
inline int64_t items_per_task(int64_t elements) { return ceil_div(int64_t{1} << 14, elements); }

}  // namespace nybble::cpu
