#include "nybble/models/families/deepseek_v4.h"

#include "nybble/models/drafters/drafters.h"
#include "nybble/models/families/deepseek_v4_names.h"
#include "nybble/models/families/families.h"

namespace nybble {
namespace {

ExpertSettings read_feed_forward(const Json& config, const DecoderSettings& decoder) {
  config["scoring_func"].require_text_or_missing("sqrtsoftplus");
  config["topk_method"].require_text_or_missing("noaux_tc");
  for (const std::string_view key : {"n_shared_experts", "n_group", "topk_group"})
    config[key].require_integer_or_missing(1);
  if (!config["norm_topk_prob"].boolean_or(true)) config["norm_topk_prob"].refuse_unsupported();
  if (config["mlp_bias"].boolean_or(false)) config["mlp_bias"].refuse_unsupported();
  ExpertSettings experts = read_experts(config, decoder, "moe_intermediate_size");
  experts.tensors.names = {"w1", "w3", "w2"};
  experts.router = "gate";
  experts.score = RouterScore::kSqrtSoftplus;
  experts.selection_bias = true;
  experts.routing_scale = static_cast<float>(config["routed_scaling_factor"].number_or(1.5, 1e-3, 1e3));
  experts.activation.limit = static_cast<float>(config["swiglu_limit"].number_or(10, 1e-3, 1e30));
  experts.shared_width = experts.tensors.width;
  experts.shared_module = "shared_experts";
  experts.gates_shared = false;
  return experts;
}

}  // namespace

DeepseekV4 DeepseekV4::read(const Json& config) {
  DecoderSettings decoder =
      read_decoder(config, {.head_dimension = 512, .max_positions = 1 << 20, .own_rope = true});
  decoder.names = {{""}, {"mtp."}, "embed", "attn_norm", "head", kDeepseekV4Respellings};
  config["hc_mult"].require_integer_or_missing(kMhcStreams);
  const auto epsilon = static_cast<float>(config["hc_eps"].number_or(1e-6, 1e-30, 1));
  return {decoder,
          read_compressed_attention(config, decoder),
          read_feed_forward(config, decoder),
          {.rms_epsilon = decoder.norm_epsilon,
           .pre_epsilon = epsilon,
           .sinkhorn_epsilon = epsilon,
           .sinkhorn_iterations = static_cast<int>(config["hc_sinkhorn_iters"].integer_or(20, 1, 1000)),
           .norm_epsilon = decoder.norm_epsilon}};
}

void DeepseekV4::record_layer(const Scope& layer, MhcResidual& residual, int ratio, bool hashed) const {
  residual.add(compressed_attention(layer / "attn", residual.read(layer / "hc_attn", layer / "attn_norm"),
                                    attention, ratio));
  ExpertSettings routed = experts;
  if (hashed) routed.hashed_vocabulary = decoder.vocabulary;
  residual.add(mix_experts(layer / "ffn", residual.read(layer / "hc_ffn", layer / "ffn_norm"), routed));
}

void record_deepseek_v4(const Json& config, const Scope& root) {
  const DeepseekV4 family = DeepseekV4::read(config);
  const DecoderSettings& decoder = family.decoder;
  const std::vector<int> ratios = read_compression_ratios(config, decoder.layers);
  const std::vector<bool> hashed = read_hashed_layers(config, decoder.layers);
  const Scope model = open_decoder(root, decoder);
  MhcResidual residual(embed(model / "embed", decoder, kMhcStreams, Precision::kActivation), family.mixing);
  for (int64_t index = 0; index < root.model().layers; ++index)
    family.record_layer(model / "layers" / index, residual, ratios[index], hashed[index]);
  project_logits(root / "head", residual.finish(model / "hc_head", model / "norm"), decoder);
  if (drafts_with(root.model(), DrafterKind::kMtp))
    record_deepseek_v4_mtp(root, config, family, residual.streams());
}

}  // namespace nybble
