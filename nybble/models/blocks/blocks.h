// The parts that families are made of. Each looks up its tensors below a scope, records its nodes, and gives
// the value that it writes.
#pragma once

#include "nybble/models/blocks/scope.h"
#include "nybble/models/blocks/settings.h"

namespace nybble {

// The start of the residual: [tokens, copies * hidden].
Value embed(const Scope& module, const DecoderSettings& decoder, int copies = 1,
            Precision precision = Precision::kFloat32);

// The same from a table that the program has already.
Value look_up(Program& program, WeightId table, float multiplier = 1, int copies = 1,
              Precision precision = Precision::kFloat32);

// The sum of the embedding and the blocks' updates, which each block reads through an RMSNorm.
class PlainResidual {
 public:
  PlainResidual(Value embedded, const DecoderSettings& decoder) : sum_(embedded), decoder_(&decoder) {}

  Value read(const Scope& norm);
  // The next read does the addition, so it must come before another.
  void add(Value update) { update_ = update; }
  // Starts the program's head: it reads only the rows that need logits.
  Value finish(const Scope& norm);
  // What the last read normalised, in float32. After finish(), only the rows that need logits hold it.
  [[nodiscard]] Value sum() const { return sum_; }

 private:
  Value add_norm(Program& program, VectorId weight, Height height);

  Value sum_;
  std::optional<Value> update_;
  const DecoderSettings* decoder_;
};

// Grouped-query attention with RoPE, over a KV cache that it declares.
Value attend(const Scope& module, Value input, AttentionSettings settings);

Value gated_mlp(const Scope& module, Value input, const MlpSettings& settings);
// The rank's part of one, for the caller to add to the others'. A narrow MLP leaves the last ranks none.
std::optional<Value> part_of_gated_mlp(const Scope& module, Value input, const MlpSettings& settings);

Value mix_experts(const Scope& module, Value input, const ExpertSettings& settings);

void project_logits(const Scope& module, Value input, const DecoderSettings& decoder);
// `head` has been through keep_own_tokens(), and had `vocabulary` rows before.
void project_logits(const Scope& scope, Value input, WeightId head, int64_t vocabulary);
// Leaves an output head the rank's rows, and gives it back.
WeightId keep_own_tokens(const Scope& module, WeightId head);

// Gives the model its sizes, of which `layers` may be fewer than the config's, and finds the parent of its
// layers.
Scope open_decoder(const Scope& root, const DecoderSettings& decoder);

// One half of layer `index`, whose tensors are below `layer`.
using LayerBlock = std::function<Value(const Scope& layer, int64_t index, Value input)>;

// What a drafter may read of a model.
struct Trunk {
  Scope root;
  Scope final_norm;
  const DecoderSettings* decoder;
  std::vector<Value> boundaries;  // the residual before each layer
  PlainResidual last;             // after the last layer, yet to be read
};

// The whole of a model that has Llama's tensor names and residual stream, with any EAGLE-3 head.
Trunk record_decoder(const Scope& root, const DecoderSettings& decoder, const LayerBlock& mix_tokens,
                     const LayerBlock& feed_forward);
// attend(), at `self_attn`. `windows` has each layer's, or is empty if none has one.
LayerBlock self_attention(AttentionSettings settings, std::vector<int> windows = {});

}  // namespace nybble
