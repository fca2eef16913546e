#include "nybble/models/decoder_blocks.h"

#include <algorithm>

namespace nybble::detail {
namespace {

AddNormOp norm_of(const Model& model) {
  return {model.hidden, model.norm_epsilon, model.residual_multiplier};
}

AddNormOp::Arguments mlp_norm_arguments(const StepBuffers& step) {
  return {.residual = step.next_residual, .update = step.update, .output = {}, .sum = step.residual};
}

std::vector<Linear> plan_qkv(std::span<WeightStack> stacks, const Planning& planning) {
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

std::optional<Operation<AttentionOp>> plan_rope_attention(const RopeOp& rope, AttentionOp attention,
                                                          Planning planning) {
  if (!planning.fuse) return std::nullopt;
  attention.rope = rope;
  planning.options.max_tokens = 1;
  return planning.operation("rope_attention", attention);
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
  planning.plan.add("experts", planned.plan(), choice.why_unquantized,
                    planned.op().top_k * planned.op().bytes_per_expert());
  return planned;
}

}  // namespace

Linear Planning::linear(std::string_view role, WeightStack weights, std::optional<AddNormOp> norm) const {
  const ActivationChoice choice = chooser.choose(
      LinearOp{weights.shape()}, {weights.calibrated, weights.without_input_scale()}, device, options);
  Linear planned(std::move(weights), device, options, {}, choice.activations, norm);
  plan.add(role, planned.plan(), choice.why_unquantized, planned.op().weight.bytes_per_expert());
  plan.weight_bytes += planned.arena_bytes();
  return planned;
}

Parameters::Parameters(std::vector<float> values, const Planning& planning) : values_(std::move(values)) {
  planning.plan.weight_bytes += Arena::stored_footprint<float>(values_);
}

NormedLinear::NormedLinear(std::string_view role, std::vector<float> norm_weight, WeightStack weights,
                           const Model& model, const Planning& planning)
    : role_(role),
      norm_weight_(std::move(norm_weight), planning),
      norm_(planning.fuse ? std::nullopt : std::optional(planning.operation("norm", norm_of(model)))),
      linear_(planning.linear(role, std::move(weights),
                              planning.fuse ? std::optional(norm_of(model)) : std::nullopt)) {}

void NormedLinear::load(Arena& arena, const PackObserver& observer) {
  norm_weight_.load(arena);
  linear_.load(arena, observer);
}

void NormedLinear::run(const StepBuffers& step, AddNormOp::Arguments norm, const MatrixView& output) const {
  norm.weight = norm_weight_.address();
  norm.output = step.normed;
  if (norm_ && step.runs("norm")) norm_->run(norm, step.context);
  if (!step.runs(role_)) return;
  if (norm_) return linear_.run(step.normed, output, step.context);
  linear_.run_after_norm(norm, output, step.context);
}

FinalNorm::FinalNorm(Model& model, const Planning& planning)
    : weight_(std::move(model.final_norm), planning),
      operation_(planning.operation("final_norm", norm_of(model))) {}

void FinalNorm::run(const StepBuffers& step, const int32_t* rows, int64_t count) const {
  operation_.run({step.residual, step.update, weight_.address(), step.normed.slice_rows(0, count), rows},
                 step.context);
}

AttentionBlock::AttentionBlock(LayerWeights& weights, const Model& model, const Planning& planning)
    : first_qkv_("qkv", std::move(weights.attention_norm), std::move(weights.qkv.at(0)), model, planning),
      other_qkv_(plan_qkv(std::span(weights.qkv).subspan(1), planning)),
      query_norm_(std::move(weights.query_norm), planning),
      key_norm_(std::move(weights.key_norm), planning),
      sinks_(std::move(weights.sinks), planning),
      kv_scales_(has_tensor_scale(planning.plan.kv_format) ? weights.kv_scales : KvScales{}),
      rope_(planning.operation(
          "rope", RopeOp{model.heads, model.norm_epsilon, model.rope_magnitude, planning.plan.kv_format})),
      decode_attention_(plan_attention(model, weights.window, /*single_runs=*/true, planning)),
      prompt_attention_(plan_attention(model, weights.window, /*single_runs=*/false, planning)),
      rope_attention_(plan_rope_attention(rope_.op(), decode_attention_.op(), planning)),
      output_(planning.linear("attention_output", std::move(weights.attention_output))) {}

void AttentionBlock::load(Arena& arena, const PackObserver& observer) {
  for (Parameters* parameters : {&query_norm_, &key_norm_, &sinks_}) parameters->load(arena);
  first_qkv_.load(arena, observer);
  for (Linear& projection : other_qkv_) projection.load(arena, observer);
  output_.load(arena, observer);
}

void AttentionBlock::run(const StepBuffers& step, const RaggedBatch& batch, KvCacheView cache,
                         const float* rope_frequencies, bool has_update) const {
  int64_t column = first_qkv_.shape().outputs();
  first_qkv_.run(step,
                 {.residual = step.residual,
                  .update = has_update ? step.update : MatrixView{},
                  .output = {},
                  .sum = step.next_residual},
                 step.qkv.slice_columns(0, column));
  for (const Linear& projection : other_qkv_) {
    const int64_t width = projection.op().weight.outputs();
    if (step.runs("qkv")) projection.run(step.normed, step.qkv.slice_columns(column, width), step.context);
    column += width;
  }
  cache.scales = kv_scales_;
  attend(step, {step.qkv, rope_frequencies, query_norm_.address(), key_norm_.address(), batch, cache});
  if (step.runs("attention_output")) output_.run(step.attended, step.update, step.context);
}

void AttentionBlock::attend(const StepBuffers& step, const RopeOp::Arguments& rope) const {
  const MatrixView queries = step.qkv.slice_columns(0, op().heads.query_width());
  const AttentionOp::Arguments whole{queries, sinks_.address(), rope.batch, rope.cache, step.attended, 0,
                                     rope};
  if (rope_attention_ && rope.tokens() == 1) {
    if (step.runs("rope_attention")) rope_attention_->run(whole, step.context);
    return;
  }
  if (step.runs("rope")) rope_.run(rope, step.context);
  if (step.runs("decode_attention")) decode_attention_.run(whole.only_single_runs(), step.context);
  if (step.runs("prompt_attention")) prompt_attention_.run(whole.after_single_runs(), step.context);
}

DenseMlpBlock::DenseMlpBlock(std::vector<float> norm, DenseMlpWeights weights, const Model& model,
                             const Planning& planning)
    : gate_up_("gate_up", std::move(norm), std::move(weights.gate_up), model, planning),
      activation_(plan_activation(gate_up_.shape(), planning)),
      down_(planning.linear("down", std::move(weights.down))) {}

void DenseMlpBlock::load(Arena& arena, const PackObserver& observer) {
  gate_up_.load(arena, observer);
  down_.load(arena, observer);
}

void DenseMlpBlock::run(const StepBuffers& step, const RoutingObserver& /*observer*/) const {
  MatrixView hidden = step.mlp_hidden.slice_columns(0, gate_up_.shape().outputs());
  gate_up_.run(step, mlp_norm_arguments(step), hidden);
  if (activation_) {
    const MatrixView activated = step.mlp_hidden.slice_columns(hidden.columns, activation_->op().columns);
    if (step.runs("activation")) activation_->run({hidden, activated}, step.context);
    hidden = activated;
  }
  if (step.runs("down")) down_.run(hidden, step.update, step.context);
}

void DenseMlpBlock::widen(ActivationShape& shape) const {
  shape.mlp_width =
      std::max(shape.mlp_width, gate_up_.shape().outputs() + (activation_ ? activation_->op().columns : 0));
}

MoeBlock::MoeBlock(std::vector<float> norm, MoeWeights weights, const Model& model, const Planning& planning)
    : router_("router", std::move(norm), std::move(weights.router), model, planning),
      experts_(plan_experts(weights, planning)) {
  planning.plan.weight_bytes += experts_.arena_bytes();
}

void MoeBlock::load(Arena& arena, const PackObserver& observer) {
  router_.load(arena, observer);
  experts_.load(arena, observer);
}

void MoeBlock::run(const StepBuffers& step, const RoutingObserver& observer) const {
  const MatrixView logits = step.router_logits.slice_columns(0, experts_.op().experts());
  router_.run(step, mlp_norm_arguments(step), logits);
  if (observer) observer(experts_.op(), logits);
  if (step.runs("experts")) experts_.run(step.normed, logits, step.update, step.context);
}

void MoeBlock::widen(ActivationShape& shape) const {
  shape.experts = std::max(shape.experts, experts_.op().experts());
}

}  // namespace nybble::detail
