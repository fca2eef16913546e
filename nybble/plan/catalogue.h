#pragma once

#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

#include "nybble/ops/add_norm.h"
#include "nybble/ops/attention.h"
#include "nybble/ops/delta_rule.h"
#include "nybble/ops/drafting.h"
#include "nybble/ops/embedding.h"
#include "nybble/ops/fetch_experts.h"
#include "nybble/ops/join.h"
#include "nybble/ops/latent.h"
#include "nybble/ops/linear.h"
#include "nybble/ops/mhc.h"
#include "nybble/ops/moe.h"
#include "nybble/ops/quantize.h"
#include "nybble/ops/rope.h"
#include "nybble/ops/sample.h"
#include "nybble/plan/kernel.h"

namespace nybble {

// A list of kernels for each operation.
template <class... Ops>
class KernelLists {
 public:
  template <class Op>
  void add(Kernel<Op> kernel) {
    std::get<std::vector<Kernel<Op>>>(lists_).push_back(std::move(kernel));
  }

  template <class Op>
  [[nodiscard]] std::span<const Kernel<Op>> kernels() const {
    return std::get<std::vector<Kernel<Op>>>(lists_);
  }

  // Calls visit(kernels<Op>()) for each operation in turn.
  template <class Visit>
  void for_each_operation(Visit visit) const {
    (visit(kernels<Ops>()), ...);
  }

  // Calls visit(std::type_identity<Op>{}) for each.
  template <class Visit>
  static void for_each_type(Visit visit) {
    (visit(std::type_identity<Ops>{}), ...);
  }

  static std::vector<std::string_view> operation_names() { return {Ops::kName...}; }

 private:
  std::tuple<std::vector<Kernel<Ops>>...> lists_;
};

// The operations that a model's program may hold, and others that only the kernel library offers.
template <class... Others>
using ProgramKernelLists =
    KernelLists<EmbeddingOp, AddNormOp, LinearOp, RopeOp, AttentionOp, DeltaRuleOp, LatentStoreOp,
                SelectEntriesOp, LatentAttentionOp, MoeOp, FetchExpertsOp, SiluAndMulOp, JoinOp, SampleOp,
                AcceptOp, GatherOp, MhcPreOp, MhcPostOp, MhcPostPreOp, MhcHeadOp, Others...>;

using Catalogue = ProgramKernelLists<MhcSinkhornOp, QuantizeOp, DequantizeOp>;

}  // namespace nybble
