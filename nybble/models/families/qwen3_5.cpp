// Qwen3.5 and Qwen3.6, with a vision tower or without.
#include <algorithm>

#include "nybble/models/families/families.h"
#include "nybble/models/families/qwen_hybrid.h"

namespace nybble {
namespace {

QwenHybrid read_language_model(const Json& config) {
  QwenHybrid hybrid = QwenHybrid::read(language_model_of(config));
  DecoderSettings& decoder = hybrid.decoder;
  decoder.tied_head |= config["tie_word_embeddings"].boolean_or(false);
  // transformers keeps the longer names when it saves the language model of a multimodal checkpoint.
  decoder.names.modules = {"model", "model.language_model"};
  if (config["text_config"]) std::ranges::reverse(decoder.names.modules);
  decoder.names.unused_prefixes.emplace_back("model.visual.");
  return hybrid;
}

}  // namespace

void record_qwen3_5(const Json& config, const Scope& root) {
  const QwenHybrid hybrid = read_language_model(config);
  const MlpSettings mlp = read_mlp(language_model_of(config));
  hybrid.record(
      root, [&](const Scope& layer, int64_t, Value input) { return gated_mlp(layer / "mlp", input, mlp); });
}

void record_qwen3_5_moe(const Json& config, const Scope& root) {
  const QwenHybrid hybrid = read_language_model(config);
  const Json text = language_model_of(config);
  // transformers renormalises whatever this says, and vLLM does not.
  if (!text["norm_topk_prob"].boolean_or(true)) text["norm_topk_prob"].refuse_unsupported();
  const ExpertSettings experts = hybrid.read_experts();
  hybrid.record(root, [&](const Scope& layer, int64_t, Value input) {
    return mix_experts(layer / "mlp", input, experts);
  });
}

}  // namespace nybble
