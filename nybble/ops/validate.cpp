// Checks the arguments of the decoder's operations.
#include <cmath>

#include "nybble/core/error.h"
#include "nybble/ops/add_norm.h"
#include "nybble/ops/attention.h"
#include "nybble/ops/checker.h"
#include "nybble/ops/embedding.h"
#include "nybble/ops/linear.h"
#include "nybble/ops/moe.h"
#include "nybble/ops/rope.h"
#include "nybble/ops/sample.h"

namespace nybble {
namespace {

void check_router(const MoeOp& op, const RouterInput& router, int64_t tokens, const Checker& check) {
  require((router.expert_map != nullptr) == (op.expert_map_size > 0),
          "moe: expert_map and expert_map_size must be given together");
  require(router.selection_bias == nullptr || op.score != RouterScore::kSoftmax,
          "moe: selection_bias needs sigmoid or square-root-softplus scores");
  require((router.by_token.table != nullptr) == op.routes_by_token,
          "moe: by_token.table and routes_by_token must be given together");
  if (op.routes_by_token) {
    check.that(!router.chosen_by_caller && router.selection_bias == nullptr,
               "experts that a table names cannot also be chosen by the caller or with a bias");
    if (tokens > 0) check.pointer("by_token.token_ids", router.by_token.token_ids);
  }
  if (router.chosen_by_caller) {
    check.matrix("expert_weights", router.values, tokens, op.top_k, DType::kFloat32);
    if (tokens > 0) check.pointer("expert_ids", router.expert_ids);
  } else {
    check.matrix("router_logits", router.values, tokens, op.router_experts(), DType::kFloat32);
  }
  if (op.gates_shared) {
    check.matrix("shared_logits", router.shared_logits, tokens, 1, DType::kFloat32);
  } else {
    check.that(router.shared_logits.data == nullptr, "shared_logits need gates_shared");
  }
}

}  // namespace

void LinearOp::validate_settings() const {
  require(groups >= 1 && weight.rows % groups == 0, "linear: ", weight.rows, " rows cannot be cut into ",
          groups, " equal groups");
  require(groups == 1 || (!weight.gated && !norm),
          "linear: a grouped product takes neither a gate nor a norm");
  require(weight.activations != Activations::kFp8 || weight.format == WeightFormat::kFp8,
          "linear: FP8 activations need fp8 weights, and these are ", name_of(weight.format));
  require(!is_native_fp4(weight.activations) || is_fp4(weight.format),
          "linear: native FP4 products need nvfp4 or mxfp4 weights, and these are ", name_of(weight.format));
}

void LinearOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  validate_settings();
  const Checker check(kName, device);
  check.product_input(arguments.input, input_columns());
  check.product_weight("weight", arguments.weight, weight, arguments.input.dtype);
  if (arguments.output.dtype != DType::kFloat32) check.same_type(arguments.input, arguments.output);
  check.matrix("output", arguments.output, arguments.tokens(), weight.outputs(), arguments.output.dtype);
  if (!norm) return;
  const AddNormOp::Arguments& first = arguments.norm;
  norm->validate(first, device);
  check.activations("input", arguments.input, first.tokens(), norm->hidden);
  check.that(
      first.output.data == arguments.input.data && first.output.row_stride == arguments.input.row_stride,
      "the norm's output must be the input");
  check.that(
      first.sum.data != nullptr && first.sum.data != first.residual.data && first.selected_rows == nullptr,
      "the norm must write its sum apart from its residual, and select no rows");
  check.that(first.update.data != first.output.data && first.update.data != arguments.output.data,
             "the norm's update must be apart from both outputs, because many blocks may be reading it");
}

void MoeOp::validate_settings() const {
  require(std::isfinite(routing_scale), "moe: routing_scale must be finite, not ", routing_scale);
  require(top_k >= 1 && top_k <= router_experts(), "moe: top_k must be from 1 to ", router_experts(),
          ", not ", top_k);
  require(!routes_by_token || score != RouterScore::kSoftmax,
          "moe: routing by token needs sigmoid or square-root-softplus scores");
  require(!shared_expert || !adds_shared_output,
          "moe: the shared expert is either in the weights or run by the caller, not both");
  require(!gates_shared || shared_expert || adds_shared_output, "moe: gates_shared needs a shared expert");
  require(gate_up.gated && !down.gated && down.experts == experts() && down.rows == hidden() &&
              gate_up.rows == 2 * width(),
          "moe: gate_up must be [experts, 2 * width, hidden] and down [experts, hidden, width]");
  require(gate_up.activations == down.activations, "moe: gate_up and down must be for the same activations");
  for (const WeightFormat format : {gate_up.format, down.format}) {
    require(!allows_fp8() || format == WeightFormat::kMxfp4 || format == WeightFormat::kFp8,
            "moe: FP8 activations need mxfp4 or fp8 experts, and these are ", name_of(format));
    require(!is_native_fp4(activations()) || is_fp4(format),
            "moe: native FP4 products need nvfp4 or mxfp4 experts, and these are ", name_of(format));
  }
  require(!allows_fp8() || gate_up.format == down.format,
          "moe: FP8 activations need the gate, up and down weights in one format");
}

void MoeOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  validate_settings();
  const Checker check(kName, device);
  check.product_input(arguments.input, hidden());
  check_router(*this, arguments.router, arguments.tokens(), check);
  check.product_weight("gate_up", arguments.gate_up, gate_up, arguments.input.dtype);
  check.product_weight("down", arguments.down, down, arguments.input.dtype);
  check.same_type(arguments.input, arguments.output);
  check.aligned_matrix("output", arguments.output, arguments.tokens(), hidden(), arguments.input.dtype);
  const MatrixView& shared = arguments.shared_output;
  if (adds_shared_output) {
    check.aligned_matrix("shared_output", shared, arguments.tokens(), hidden(), arguments.input.dtype);
    check.that(arguments.tokens() == 0 || shared.data != arguments.output.data,
               "shared_output must be apart from output");
  } else {
    check.that(shared.data == nullptr, "shared_output needs adds_shared_output");
  }
}

void EmbeddingOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  require(table.format == WeightFormat::kBFloat16, "embedding: the table must be bf16");
  const Checker check(kName, device);
  check.pointer("token_ids", arguments.token_ids);
  check.weight("table", arguments.table, table);
  check.that(copies >= 1, "copies must be at least 1, not ", copies);
  const DType dtype = arguments.output.dtype == DType::kFloat32 ? DType::kFloat32 : device.activation_dtype();
  check.aligned_matrix("output", arguments.output, arguments.tokens(), copies * table.columns, dtype);
}

void AddNormOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const Checker check(kName, device);
  const int64_t rows = arguments.selected_rows != nullptr ? arguments.residual.rows : arguments.tokens();
  check.aligned_matrix("residual", arguments.residual, rows, hidden, DType::kFloat32);
  if (arguments.sum.data != nullptr)
    check.aligned_matrix("sum", arguments.sum, rows, hidden, DType::kFloat32);
  if (arguments.update.data != nullptr) check.activations("update", arguments.update, rows, hidden);
  check.aligned_matrix("weight",
                       MatrixView::dense(const_cast<float*>(arguments.weight), DType::kFloat32, 1, hidden), 1,
                       hidden, DType::kFloat32);
  check.activations("output", arguments.output, arguments.tokens(), hidden);
}

void RopeOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  require(heads.dimension % 2 == 0, "rope: the head dimension must be even, not ", heads.dimension);
  require(unrotated >= 0 && unrotated < heads.dimension && unrotated % 2 == 0,
          "rope: the unrotated elements must be an even number below the head dimension, not ", unrotated);
  const Checker check(kName, device);
  check.activations("qkv", arguments.qkv, arguments.tokens(), heads.qkv_width());
  check.pointer("frequencies", arguments.frequencies);
  check.paged_batch(arguments.batch, arguments.cache, kv_format, heads.dimension);
}

void AttentionOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  require(heads.kv_heads > 0 && heads.query_heads % heads.kv_heads == 0, "attention: ", heads.query_heads,
          " query heads cannot share ", heads.kv_heads, " KV heads evenly");
  const Checker check(kName, device);
  check.activations("queries", arguments.queries, arguments.queries.rows, heads.first_key_column());
  check.paged_batch(arguments.batch, arguments.cache, kv_format, heads.dimension);
  check.activations("output", arguments.output, arguments.queries.rows, heads.query_width());
  const RaggedBatch& batch = arguments.batch;
  check.that(batch.short_runs >= 0 && batch.short_runs <= batch.sequences &&
                 batch.sequences <= arguments.queries.rows,
             "batch.short_runs, batch.sequences and the rows of queries must ascend from 0");
  check.that(batch.short_runs <= batch.short_tokens && batch.short_tokens <= arguments.queries.rows,
             "batch.short_tokens must be from batch.short_runs to the rows of queries");
  if (!rope) return;
  const MatrixView& qkv = arguments.rope.qkv;
  rope->validate(arguments.rope, device);
  check.that(rope->heads == heads && rope->kv_format == kv_format, "its rope must have its heads and cache");
  check.that(qkv.data == arguments.queries.data && qkv.row_stride == arguments.queries.row_stride &&
                 qkv.rows == arguments.tokens() && arguments.first_token() == 0,
             "its rope must take the tokens of the queries");
  check.that(arguments.rope.cache.keys == arguments.cache.keys &&
                 arguments.rope.cache.values == arguments.cache.values &&
                 arguments.rope.batch.positions == batch.positions &&
                 arguments.rope.batch.page_table == batch.page_table,
             "its rope must be given the same batch and cache");
}

void SampleOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const Checker check(kName, device);
  check.matrix("logits", arguments.logits, arguments.tokens(), vocabulary, DType::kFloat32);
  check.pointer("rows", arguments.rows);
  check.pointer("token_ids", arguments.token_ids);
  if (arguments.masks != nullptr) check.pointer("adjustments", arguments.adjustments);
  if (arguments.adjustments != nullptr) check.pointer("adjusted_tokens", arguments.adjusted_tokens);
  check.that(arguments.ids == nullptr || (arguments.adjustments == nullptr && arguments.reports == nullptr),
             "logits with ids of their own take no adjustments and give no reports");
}

}  // namespace nybble
