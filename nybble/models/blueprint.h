// What a config says about a model, before any tensor is looked at. Each family fills one in.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "nybble/checkpoint/json.h"
#include "nybble/models/model.h"

namespace nybble {

// Far above any published model, and low enough that no product of them overflows.
constexpr int64_t kMaxLayers = 512;
constexpr int64_t kMaxHidden = 1 << 16;
constexpr int64_t kMaxWidth = 1 << 18;
constexpr int64_t kMaxVocabulary = 1 << 21;
constexpr int64_t kMaxHeads = 1024;
constexpr int64_t kMaxHeadDimension = 1024;
constexpr int64_t kMaxExperts = 4096;
constexpr int64_t kMaxExpertsInModel = 1 << 17;
constexpr int64_t kMaxPositions = 1 << 24;  // RoPE holds positions in float32

struct ExpertBlueprint {
  int64_t count = 0;
  int64_t width = 0;
  MoeSettings settings;
  bool biases = false;  // on the router and both projections
  // gpt-oss: gate and up rows alternate in the fused tensor, and plain tensors are [experts, in, out].
  bool interleaved = false;

  // Names below "model.layers.N.". Experts are modules `module`.E.gate_proj and so on, or the fused tensors
  // `module`.gate_up_proj and `module`.down_proj, or fused tensors under the older names.
  std::string module = "mlp.experts";
  std::string router;
  std::string older_gate_up = {};
  std::string older_down = {};
  std::string older_router = {};
};

struct LayerBlueprint {
  int window = 0;
  bool has_experts = false;
};

struct Blueprint {
  Model model;  // with everything but its weights
  std::vector<LayerBlueprint> layers;
  bool tied_head = false;
  bool attention_biases = false;
  bool head_norms = false;  // on each query and key head
  bool sinks = false;
  float logit_multiplier = 1;
  int64_t mlp_width = 0;  // of the layers without experts
  bool mlp_biases = false;
  ExpertBlueprint experts;
};

// What transformers assumes for a family when the config is silent.
struct FamilyDefaults {
  int head_dimension = 0;  // 0 for hidden / heads
  double norm_epsilon = 1e-6;
  int64_t max_positions = 2048;
  bool attention_biases = false;
  double rope_base = 10'000;
  std::string_view rope_scaling = "{}";  // JSON
};

// The settings that every family shares. Layers start out dense, with full attention.
Blueprint read_blueprint(const Json& config, const FamilyDefaults& defaults);

// Gives every layer experts, whose width is under `width_key`.
void read_experts(const Json& config, std::string_view width_key, Blueprint& blueprint);

// `sliding_window`, which is 0 when it is null and `fallback` when it is missing.
int read_window(const Json& config, int fallback);

// Gives `window` to the layers that `layer_types` marks as sliding or, without it, that `slides` picks.
void assign_windows(const Json& config, int window, const std::function<bool(int64_t)>& slides,
                    Blueprint& blueprint);

// For families whose reference implementation has no sliding window.
void refuse_windows(const Json& config, Blueprint& blueprint);

}  // namespace nybble
