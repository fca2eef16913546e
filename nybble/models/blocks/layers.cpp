#include "nybble/models/blocks/blocks.h"
#include "nybble/models/drafters/drafters.h"

namespace nybble {

Scope open_decoder(const Scope& root, const DecoderSettings& decoder) {
  Model& model = root.model();
  model.vocabulary = decoder.vocabulary;
  model.layers = model.layer_limit.value_or(decoder.layers);
  require(model.layers >= 1 && model.layers <= decoder.layers, "num_hidden_layers must be from 1 to ",
          decoder.layers, ", the model's own, not ", model.layers);
  model.max_positions = decoder.max_positions;
  return (root / root.source().locate_decoder(decoder.names)).with_norm_offset(decoder.norm_offset);
}

Trunk record_decoder(const Scope& root, const DecoderSettings& decoder, const LayerBlock& mix_tokens,
                     const LayerBlock& feed_forward) {
  const Scope model = open_decoder(root, decoder);
  PlainResidual residual(embed(model / decoder.names.embedding, decoder), decoder);
  std::vector<Value> boundaries;
  for (int64_t index = 0; index < root.model().layers; ++index) {
    const Scope layer = model / "layers" / index;
    residual.add(mix_tokens(layer, index, residual.read(layer / "input_layernorm")));
    boundaries.push_back(residual.sum());
    residual.add(feed_forward(layer, index, residual.read(layer / "post_attention_layernorm")));
  }
  Trunk trunk{root, model / "norm", &decoder, std::move(boundaries), residual};
  project_logits(root / decoder.names.head, residual.finish(trunk.final_norm), decoder);
  if (drafts_with(root.model(), DrafterKind::kEagle3)) record_eagle3(trunk);
  return trunk;
}

LayerBlock self_attention(AttentionSettings settings, std::vector<int> windows) {
  return [settings = std::move(settings), windows = std::move(windows)](const Scope& layer, int64_t index,
                                                                        Value input) mutable {
    settings.window = windows.empty() ? 0 : windows[index];
    return attend(layer / "self_attn", input, settings);
  };
}

}  // namespace nybble
