#include "nybble/models/decoder.h"

#include <algorithm>

namespace nybble {
namespace {

using detail::Planning;

int64_t source_bytes(const WeightMatrix& matrix) {
  return stored_bytes(matrix.format, matrix.rows * matrix.columns);
}

int64_t source_bytes(const Model& model) {
  int64_t bytes = 0;
  const auto count = [&](const WeightStack& stack) {
    for (const WeightMatrix& matrix : stack.matrices) bytes += source_bytes(matrix);
  };
  count(model.embedding);
  if (model.head) count(*model.head);
  for (const LayerWeights& layer : model.layers) {
    std::ranges::for_each(layer.qkv, count);
    count(layer.attention_output);
    if (const auto* moe = std::get_if<MoeWeights>(&layer.mlp)) count(moe->router);
    std::visit([&](const auto& mlp) { count(mlp.gate_up), count(mlp.down); }, layer.mlp);
  }
  return bytes;
}

std::variant<detail::DenseMlpBlock, detail::MoeBlock> plan_mlp(LayerWeights& weights, const Model& model,
                                                               const Planning& planning) {
  if (auto* moe = std::get_if<MoeWeights>(&weights.mlp)) {
    return detail::MoeBlock(std::move(weights.mlp_norm), std::move(*moe), model, planning);
  }
  return detail::DenseMlpBlock(std::move(weights.mlp_norm), std::move(std::get<DenseMlpWeights>(weights.mlp)),
                               model, planning);
}

std::vector<WeightStack> one_for_each_matrix(const std::vector<WeightStack>& stacks) {
  std::vector<WeightStack> separate;
  for (const WeightStack& stack : stacks) {
    auto bias = stack.bias.begin();
    for (const WeightMatrix& matrix : stack.matrices) {
      const auto bias_end = stack.bias.empty() ? bias : bias + matrix.rows;
      separate.push_back({.matrices = {matrix},
                          .format = stack.format,
                          .bias = {bias, bias_end},
                          .calibrated = stack.calibrated});
      bias = bias_end;
    }
  }
  return separate;
}

void unfuse(LayerWeights& layer) {
  layer.qkv = one_for_each_matrix(layer.qkv);
  if (auto* mlp = std::get_if<DenseMlpWeights>(&layer.mlp)) mlp->gate_up.gated = false;
}

Model& with_options(Model& model, const DecoderOptions& options) {
  if (!options.fuse) std::ranges::for_each(model.layers, unfuse);
  return model;
}

KvFormat choose_kv_format(const Model& model, const DeviceDescription& device,
                          const DecoderOptions& options) {
  const KvFormat plain = device.backend == Backend::kReference ? KvFormat::kFloat32 : KvFormat::kBFloat16;
  const KvFormat format =
      options.kv_format.value_or(model.asks_for_fp8_kv_cache ? KvFormat::kFp8E4m3 : plain);
  require_whole_blocks(format, model.heads.dimension);
  if (model.kv_scale_fault && has_tensor_scale(format)) {
    fail(*model.kv_scale_fault, "; the ", name_of(format),
         " KV cache needs those scales, but kv_cache_dtype bf16 and mxfp8 do not");
  }
  return format;
}

}  // namespace

Decoder::Decoder(Model model, const DeviceDescription& device, const DecoderOptions& options)
    : Decoder(with_options(model, options), device, options.plan,
              {options.max_logit_rows, options.plan.kernels}, ActivationChooser(options.activations),
              choose_kv_format(model, device, options), options.fuse) {}

Decoder::Decoder(Model& model, const DeviceDescription& device, const PlanOptions& step,
                 const PlanOptions& logits, ActivationChooser chooser, KvFormat kv_format, bool fuse)
    : plan_{.kv_format = kv_format},
      source_bytes_(source_bytes(model)),
      release_(std::move(model.release)),
      embedding_source_(std::move(model.embedding)),
      tied_head_(!model.head),
      embedding_(Planning{device, step, plan_, chooser}.operation(
          "embedding", EmbeddingOp{embedding_source_.shape(), model.embedding_multiplier})),
      rope_frequencies_(std::move(model.rope_frequencies), {device, step, plan_, chooser}),
      layers_(plan_layers(model, {device, step, plan_, chooser, fuse})),
      final_norm_(model, {device, logits, plan_, chooser}),
      head_(Planning{device, logits, plan_, chooser}.linear("head", model.head.value_or(embedding_source_))),
      sampler_(Planning{device, logits, plan_, chooser}.operation("sample", SampleOp{model.vocabulary})),
      activation_shape_{.dtype = device.activation_dtype(),
                        .tokens = step.max_tokens,
                        .logit_rows = logits.max_tokens,
                        .hidden = model.hidden,
                        .heads = model.heads,
                        .vocabulary = model.vocabulary,
                        .workspace_bytes = plan_.workspace_bytes()},
      kv_shape_{kv_format, std::ssize(layers_), model.heads} {
  for (const Layer& layer : layers_) {
    std::visit([&](const auto& mlp) { mlp.widen(activation_shape_); }, layer.mlp);
  }
  plan_.require_choices_used(step);
  chooser.require_request_met();
  plan_.activation_warning = chooser.warning();
  // A tied table is already counted, as the head.
  if (!tied_head_) plan_.weight_bytes += embedding_source_.arena_bytes(device.backend);
  plan_.kv_bytes_per_token = kv_shape_.bytes_per_token();
  plan_.activation_bytes = StepBuffers::arena_bytes(activation_shape_);
}

std::vector<Decoder::Layer> Decoder::plan_layers(Model& model, const Planning& planning) {
  require(!model.layers.empty(), "a model needs at least one layer");
  std::vector<Layer> layers;
  layers.reserve(model.layers.size());
  for (LayerWeights& weights : model.layers) {
    layers.push_back({.attention = {weights, model, planning}, .mlp = plan_mlp(weights, model, planning)});
  }
  return layers;
}

int64_t Decoder::kv_bytes_read(int64_t context) const {
  int64_t keys = 0;
  for (const Layer& layer : layers_) {
    keys += context - layer.attention.op().first_visible_key(static_cast<int>(context - 1));
  }
  return keys * kv_shape_.layer_bytes_per_token();
}

void Decoder::load(Device& device, int64_t kv_pages, const Progress& progress) {
  require(!memory_, "a decoder can be loaded only once");
  Arena weights(device, plan_.weight_bytes, "the weights");
  Arena activations(device, plan_.activation_bytes, "activations");
  memory_ = Memory{std::move(weights), std::move(activations), KvCache(device, kv_shape_, kv_pages)};
  activations_ = StepBuffers::take(memory_->activations, activation_shape_);

  int64_t done = 0;
  if (progress) progress(done, source_bytes_);
  pack_weights(memory_->weights, [&](const WeightMatrix& matrix) {
    if (release_) release_(matrix);
    done += source_bytes(matrix);
    if (progress) progress(done, source_bytes_);
  });
  device.synchronize();
  embedding_source_ = {};
  release_ = {};  // lets go of the files
}

void Decoder::pack_weights(Arena& arena, const PackObserver& observer) {
  embedding_table_ = embedding_source_.pack(arena, observer);
  rope_frequencies_.load(arena);
  for (Layer& layer : layers_) {
    layer.attention.load(arena, observer);
    std::visit([&](auto& mlp) { mlp.load(arena, observer); }, layer.mlp);
  }
  final_norm_.load(arena);
  if (tied_head_) {
    head_.share(embedding_table_);
  } else {
    head_.load(arena, observer);
  }
}

StepBuffers Decoder::buffers_for(const DecoderInput& input) const {
  if (!memory_) fail("the decoder is not loaded");
  StepBuffers step = activations_.first(input.tokens);
  step.only_role = input.only_role;
  return step;
}

void Decoder::forward(const DecoderInput& input, const RoutingObserver& observer) const {
  const StepBuffers step = buffers_for(input);
  if (step.runs("embedding")) {
    embedding_.run({input.token_ids, embedding_table_, step.residual, input.draws}, step.context);
  }
  for (size_t index = 0; index < layers_.size(); ++index) {
    const Layer& layer = layers_[index];
    layer.attention.run(step, input.batch, memory_->kv_cache.layer(index), rope_frequencies_.address(),
                        /*has_update=*/index > 0);
    std::visit([&](const auto& mlp) { mlp.run(step, observer); }, layer.mlp);
  }
}

void Decoder::compute_logits(const DecoderInput& input, const int32_t* rows, int64_t count) const {
  const StepBuffers step = buffers_for(input);
  if (step.runs("final_norm")) final_norm_.run(step, rows, count);
  if (step.runs("head")) head_.run(step.normed.slice_rows(0, count), logits(count), step.context);
}

}  // namespace nybble
