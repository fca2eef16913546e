#include "nybble/models/families/qwen_hybrid.h"

#include "nybble/models/drafters/drafters.h"

namespace nybble {
namespace {

std::vector<bool> read_recurrent_layers(const Json& config, int64_t layers) {
  std::vector<bool> recurrent;
  for (const Json& type : read_layer_types(config, layers)) {
    recurrent.push_back(type.text() == "linear_attention");
    if (!recurrent.back() && type.text() != "full_attention")
      type.refuse_unsupported("linear_attention and full_attention");
  }
  if (!recurrent.empty()) return recurrent;
  const int64_t interval = config["full_attention_interval"].integer_or(4, 1, kMaxLayers);
  for (int64_t layer = 0; layer < layers; ++layer) recurrent.push_back((layer + 1) % interval != 0);
  return recurrent;
}

}  // namespace

QwenHybrid QwenHybrid::read(const Json& config) {
  DecoderSettings decoder = read_decoder(
      config,
      {.head_dimension = 256, .max_positions = 32768, .partial_rotary_factor = 0.25, .shared_expert = true});
  decoder.norm_offset = 1;
  decoder.names.unused_prefixes = {"mtp."};
  decoder.attention.head_norms = true;
  decoder.attention.output_gate = config["attn_output_gate"].boolean_or(true);
  return {decoder, read_delta_net(config, decoder), read_recurrent_layers(config, decoder.layers), config};
}

ExpertSettings QwenHybrid::read_experts() const {
  ExpertSettings experts = nybble::read_experts(config, decoder, "moe_intermediate_size");
  experts.router = "gate";
  experts.shared_width = config["shared_expert_intermediate_size"].integer_or(512, 0, kMaxWidth);
  return experts;
}

void QwenHybrid::record(const Scope& root, const LayerBlock& feed_forward) const {
  const auto mix_tokens = [&](const Scope& layer, int64_t index, Value input) {
    return recurrent[index] ? gated_delta_net(layer / "linear_attn", input, delta_net)
                            : attend(layer / "self_attn", input, decoder.attention);
  };
  const Trunk trunk = record_decoder(root, decoder, mix_tokens, feed_forward);
  if (drafts_with(root.model(), DrafterKind::kMtp)) record_qwen_mtp(trunk, config, feed_forward);
}

}  // namespace nybble
