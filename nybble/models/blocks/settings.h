// What a config says about the blocks of a model, before any tensor is looked at.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "nybble/checkpoint/json.h"
#include "nybble/models/limits.h"
#include "nybble/models/weight_source.h"
#include "nybble/ops/activation.h"
#include "nybble/ops/router.h"

namespace nybble {

// What transformers assumes for a family when the config is silent.
struct FamilyDefaults {
  int head_dimension = 0;  // 0 for hidden / heads
  double norm_epsilon = 1e-6;
  int64_t max_positions = 2048;
  bool attention_biases = false;
  double rope_base = 10'000;
  std::string_view rope_scaling = "{}";  // JSON
  // A family that has one reads `partial_rotary_factor`, and ignores the mrope keys. Others rotate whole
  // heads.
  std::optional<double> partial_rotary_factor = {};
  bool shared_expert = false;  // whether it reads `shared_expert_intermediate_size`, which others refuse
  bool own_rope = false;       // whether it reads the RoPE settings itself
};

struct AttentionSettings {
  HeadShape heads;
  float scale = 1;
  int window = 0;  // 0 sees every key
  bool biases = false;
  bool head_norms = false;  // on each query and key head
  float norm_epsilon = 0;
  bool sinks = false;
  bool output_gate = false;  // q_proj has, for each head, its query's rows and then as many for a gate
  std::vector<float> rope_frequencies = {};  // one for each rotated pair, which are the first of a head
  float rope_magnitude = 1;
  std::optional<int64_t> output_width = {};  // if it is not the input's
};

struct DecoderSettings {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t layers = 0;
  int64_t max_positions = 0;
  float norm_epsilon = 0;
  float norm_offset = 0;  // norms multiply by this plus their stored weights
  bool tied_head = false;
  float embedding_multiplier = 1;
  float residual_multiplier = 1;
  float logit_multiplier = 1;
  AttentionSettings attention = {};
  DecoderNames names = {};
};

struct MlpSettings {
  int64_t width = 0;
  bool biases = false;
  GatedNames names = {};
  float limit = GatedActivation{}.limit;
};

struct ExpertSettings {
  ExpertTensors tensors;
  int top_k = 1;
  bool renormalize = true;
  GatedActivation activation = {};
  bool biases = false;  // on the router and both projections
  std::string router = {};
  std::string older_router = {};  // taken if the checkpoint lacks `router`
  RouterScore score = RouterScore::kSoftmax;
  float routing_scale = 1;
  bool selection_bias = false;  // the router's `bias` is added to scores, for choosing only
  // If not 0, the router's `tid2eid` names the experts of each of this many tokens, and there is no bias.
  int64_t hashed_vocabulary = 0;
  // Of the shared expert, a SiLU MLP with the others' names and limit; 0 for none.
  int64_t shared_width = 0;
  std::string shared_module = "shared_expert";
  bool gates_shared = true;  // by σ(`shared_expert_gate`)
};

// The settings that every family shares.
DecoderSettings read_decoder(const Json& config, const FamilyDefaults& defaults = {});
MlpSettings read_mlp(const Json& config);
ExpertSettings read_experts(const Json& config, const DecoderSettings& decoder, std::string_view width_key);

// By layer, whether it has experts: from `decoder_sparse_step` and `mlp_only_layers`.
std::vector<bool> read_sparse_layers(const Json& config, int64_t layers);

// By layer, whether a table gives each token's experts: from `mlp_layer_types` or `num_hash_layers`.
std::vector<bool> read_hashed_layers(const Json& config, int64_t layers);

// `layer_types`, which is empty or has an entry for each layer.
std::vector<Json> read_layer_types(const Json& config, int64_t layers);

// `sliding_window`, which is 0 when it is null and `fallback` when it is missing.
int read_window(const Json& config, int fallback);

// By layer: `window` for those that `layer_types` marks as sliding or, without it, that `slides` picks.
std::vector<int> read_windows(const Json& config, const DecoderSettings& decoder, int window,
                              const std::function<bool(int64_t)>& slides);

// For families whose reference implementation has no sliding window.
void refuse_windows(const Json& config, const DecoderSettings& decoder);

}  // namespace nybble
