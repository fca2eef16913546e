#pragma once

#include "nybble/plan/catalogue.h"

namespace nybble::cpu {

Kernel<EmbeddingOp> embedding_kernel();
Kernel<AddNormOp> add_norm_kernel();
Kernel<LinearOp> linear_kernel();
Kernel<RopeOp> rope_kernel();
Kernel<AttentionOp> attention_kernel();
Kernel<MoeOp> moe_kernel();
Kernel<SampleOp> sample_kernel();

// How many items of `elements` elements make a task that is worth handing to another thread.
inline int64_t items_per_task(int64_t elements) { return ceil_div(int64_t{1} << 14, elements); }

}  // namespace nybble::cpu
