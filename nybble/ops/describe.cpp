// One line for the shape of each of the decoder's operations, as plans and errors show it.
#include "nybble/core/error.h"
#include "nybble/ops/add_norm.h"
#include "nybble/ops/attention.h"
#include "nybble/ops/embedding.h"
#include "nybble/ops/linear.h"
#include "nybble/ops/moe.h"
#include "nybble/ops/rope.h"
#include "nybble/ops/sample.h"

namespace nybble {
namespace {

std::string describe_heads(const HeadShape& heads, KvFormat format) {
  return concat(heads.query_heads, "/", heads.kv_heads, " heads of ", heads.dimension,
                heads.gated ? ", gated, " : ", ", name_of(format), " cache");
}

std::string_view describe_allowed(Activations activations) {
  if (activations == Activations::kAsGiven) return "";
  return activations == Activations::kFp8 ? ", FP8 allowed" : ", native FP4 allowed";
}

}  // namespace

std::string LinearOp::describe() const {
  return concat(name_of(weight.format), " ", input_columns(), " -> ", weight.outputs(),
                groups > 1 ? concat(", in ", groups, " groups") : "", weight.gated ? ", gated" : "",
                norm ? ", after add_norm" : "", describe_allowed(weight.activations));
}

std::string MoeOp::describe() const {
  const std::string down_format = down.format == gate_up.format ? "" : concat("/", name_of(down.format));
  return concat(name_of(gate_up.format), down_format, " ", hidden(), " x ", width(), ", top ", top_k, " of ",
                router_experts(), routes_by_token ? " by token" : "",
                expert_map_size > 0 ? concat(", ", routed_experts(), " held") : "",
                shared_expert ? ", 1 shared" : "", adds_shared_output ? ", 1 shared apart" : "",
                describe_allowed(activations()));
}

std::string EmbeddingOp::describe() const {
  return concat(name_of(table.format), " ", table.rows, " x ", table.columns,
                copies > 1 ? concat(", ", copies, " copies") : "");
}

std::string AddNormOp::describe() const { return concat("width ", hidden); }

std::string RopeOp::describe() const {
  return concat(describe_heads(heads, kv_format), unrotated > 0 ? concat(", ", 2 * pairs(), " rotated") : "");
}

std::string AttentionOp::describe() const {
  return concat(describe_heads(heads, kv_format), window > 0 ? concat(", window ", window) : "",
                longest_run == 1 ? ", one token a sequence" : "",
                longest_run > 1 ? concat(", up to ", longest_run, " tokens a sequence") : "",
                rope ? ", after rope" : "");
}

std::string SampleOp::describe() const { return concat("vocabulary ", vocabulary); }

}  // namespace nybble
