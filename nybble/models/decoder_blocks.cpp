#include "nybble/models/decoder_blocks.h"

#include <algorithm>

namespace nybble::detail {
namespace {

std::vector<Linear> plan_qkv(std::vector<WeightStack> stacks, const Planning& planning) {
  std::vector<Linear> projections;
  projections.reserve(stacks.size());
  for (WeightStack& stack : stacks) projections.push_back(planning.linear("qkv", std::move(stack)));
  return projections;
}

Operation<AttentionOp> plan_attention(const Model& model, int window, bool single_runs,
                                      const Planning& planning) {
  return planning.operation(
      single_runs ? "decode_attention" : "prompt_attention",
      AttentionOp{model.heads, model.attention_scale, window, planning.plan.kv_format, single_runs});
}

std::optional<Operation<SiluAndMulOp>> plan_activation(const WeightShape& gate_up, const Planning& planning) {
  if (gate_up.gated) return std::nullopt;
  return planning.operation("activation", SiluAndMulOp{gate_up.rows / 2, planning.device.activation_dtype()});
}

Moe plan_experts(MoeWeights& weights, const Planning& planning) {
  Calibration calibration{weights.gate_up.calibrated && weights.down.calibrated,
                          weights.gate_up.without_input_scale()};
  if (calibration.lacking_tensor.empty()) calibration.lacking_tensor = weights.down.without_input_scale();
  MoeSettings& settings = weights.settings;
  const ActivationChoice choice =
      planning.chooser.choose(settings.op(weights.gate_up.shape(), weights.down.shape()), calibration,
                              planning.device, planning.options);
  settings.activations = choice.activations;
  Moe planned(std::move(weights.gate_up), std::move(weights.down), settings, planning.device,
              planning.options);
  planning.plan.add("experts", planned.plan(), choice.why_unquantized);
  return planned;
}

}  // namespace

Linear Planning::linear(std::string_view role, WeightStack weights) const {
  const ActivationChoice choice = chooser.choose(
      LinearOp{weights.shape()}, {weights.calibrated, weights.without_input_scale()}, device, options);
  Linear planned(std::move(weights), device, options, {}, choice.activations);
  plan.add(role, planned.plan(), choice.why_unquantized);
  plan.weight_bytes += planned.arena_bytes();
  plan.bytes_per_decoded_token += planned.op().weight.bytes_per_expert();
  return planned;
}

Parameters::Parameters(std::vector<float> values, const Planning& planning) : values_(std::move(values)) {
  planning.plan.weight_bytes += Arena::stored_footprint<float>(values_);
}

Norm::Norm(std::string_view role, std::vector<float> weight, const Model& model, const Planning& planning)
    : weight_(std::move(weight), planning),
      operation_(
          planning.operation(role, AddNormOp{model.hidden, model.norm_epsilon, model.residual_multiplier})) {}

void Norm::run(const StepBuffers& step, bool has_update) const {
  operation_.run({step.residual, has_update ? step.update : MatrixView{}, weight_.address(), step.normed},
                 step.context);
}

void Norm::run_selected(const StepBuffers& step, const int32_t* rows, int64_t count) const {
  operation_.run({step.residual, step.update, weight_.address(), step.normed.slice_rows(0, count), rows},
                 step.context);
}

AttentionBlock::AttentionBlock(LayerWeights& weights, const Model& model, const Planning& planning)
    : qkv_(plan_qkv(std::move(weights.qkv), planning)),
      query_norm_(std::move(weights.query_norm), planning),
      key_norm_(std::move(weights.key_norm), planning),
      sinks_(std::move(weights.sinks), planning),
      kv_scales_(has_tensor_scale(planning.plan.kv_format) ? weights.kv_scales : KvScales{}),
      rope_(planning.operation(
          "rope", RopeOp{model.heads, model.norm_epsilon, model.rope_magnitude, planning.plan.kv_format})),
      decode_attention_(plan_attention(model, weights.window, /*single_runs=*/true, planning)),
      prompt_attention_(plan_attention(model, weights.window, /*single_runs=*/false, planning)),
      output_(planning.linear("attention_output", std::move(weights.attention_output))) {}

void AttentionBlock::load(Arena& arena, const PackObserver& observer) {
  for (Parameters* parameters : {&query_norm_, &key_norm_, &sinks_}) parameters->load(arena);
  for (Linear& projection : qkv_) projection.load(arena, observer);
  output_.load(arena, observer);
}

void AttentionBlock::run(const StepBuffers& step, const RaggedBatch& batch, KvCacheView cache,
                         const float* rope_frequencies) const {
  int64_t column = 0;
  for (const Linear& projection : qkv_) {
    const int64_t width = projection.op().weight.outputs();
    projection.run(step.normed, step.qkv.slice_columns(column, width), step.context);
    column += width;
  }
  cache.scales = kv_scales_;
  rope_.run({step.qkv, rope_frequencies, query_norm_.address(), key_norm_.address(), batch, cache},
            step.context);
  const MatrixView queries = step.qkv.slice_columns(0, op().heads.query_width());
  const AttentionOp::Arguments whole{queries, sinks_.address(), batch, cache, step.attended};
  decode_attention_.run(whole.only_single_runs(), step.context);
  prompt_attention_.run(whole.after_single_runs(), step.context);
  output_.run(step.attended, step.update, step.context);
}

DenseMlpBlock::DenseMlpBlock(DenseMlpWeights weights, const Planning& planning)
    : gate_up_(planning.linear("gate_up", std::move(weights.gate_up))),
      activation_(plan_activation(gate_up_.op().weight, planning)),
      down_(planning.linear("down", std::move(weights.down))) {}

void DenseMlpBlock::load(Arena& arena, const PackObserver& observer) {
  gate_up_.load(arena, observer);
  down_.load(arena, observer);
}

void DenseMlpBlock::run(const StepBuffers& step, const RoutingObserver& /*observer*/) const {
  MatrixView hidden = step.mlp_hidden.slice_columns(0, gate_up_.op().weight.outputs());
  gate_up_.run(step.normed, hidden, step.context);
  if (activation_) {
    const MatrixView activated = step.mlp_hidden.slice_columns(hidden.columns, activation_->op().columns);
    activation_->run({hidden, activated}, step.context);
    hidden = activated;
  }
  down_.run(hidden, step.update, step.context);
}

void DenseMlpBlock::widen(ActivationShape& shape) const {
  shape.mlp_width = std::max(shape.mlp_width,
                             gate_up_.op().weight.outputs() + (activation_ ? activation_->op().columns : 0));
}

MoeBlock::MoeBlock(MoeWeights weights, const Planning& planning)
    : router_(planning.linear("router", std::move(weights.router))),
      experts_(plan_experts(weights, planning)) {
  planning.plan.weight_bytes += experts_.arena_bytes();
  planning.plan.bytes_per_decoded_token += experts_.op().top_k * experts_.op().bytes_per_expert();
}

void MoeBlock::load(Arena& arena, const PackObserver& observer) {
  router_.load(arena, observer);
  experts_.load(arena, observer);
}

void MoeBlock::run(const StepBuffers& step, const RoutingObserver& observer) const {
  const MatrixView logits = step.router_logits.slice_columns(0, experts_.op().experts());
  router_.run(step.normed, logits, step.context);
  if (observer) observer(experts_.op(), logits);
  experts_.run(step.normed, logits, step.update, step.context);
}

void MoeBlock::widen(ActivationShape& shape) const {
  shape.experts = std::max(shape.experts, experts_.op().experts());
}

}  // namespace nybble::detail
