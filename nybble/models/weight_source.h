// Where a model's weights come from: a checkpoint's files, or a seed.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nybble/checkpoint/quantization_scheme.h"
#include "nybble/checkpoint/tensor_store.h"
#include "nybble/models/model.h"

namespace nybble {

constexpr std::string_view kHeadModule = "lm_head";

// A projection reads the residual stream (q, k, v, gate, up) or writes to it (o, down).
enum class MatrixRole : uint8_t { kEmbedding, kHead, kRouter, kReadsResidual, kWritesResidual };
enum class VectorRole : uint8_t {
  kNorm,
  kFinalNorm,
  kBias,  // sinks too
  // A recurrent layer's conv1d, A_log and dt_bias.
  kConvolution,
  kLogDecayRate,
  kTimeStepBias,
  // A hyper-connection's fn, scale and base.
  kMixingProjection,
  kMixingScale,
  kMixingBase,
};

// Where a checkpoint keeps its language model.
struct DecoderNames {
  // The parent of the embedding, the layers and the final norm: the usual name, and then any others.
  std::vector<std::string> modules = {"model"};
  // What the names of tensors start with that text does not need, such as a vision tower's.
  std::vector<std::string> unused_prefixes = {};
  std::string embedding = "embed_tokens";
  std::string first_norm = "input_layernorm";  // of a layer
  std::string head{kHeadModule};               // which is not below `modules`
  std::span<const Respelling> respellings = {};
};

// The projections of a gated MLP.
struct GatedNames {
  std::string_view gate = "gate_proj";
  std::string_view up = "up_proj";
  std::string_view down = "down_proj";
};

// Experts are modules `module`.E.gate_proj and so on, or the fused tensors `module`.gate_up_proj and
// `module`.down_proj, or fused tensors under the older names.
struct ExpertTensors {
  int64_t count = 0;
  int64_t width = 0;
  // gpt-oss: gate and up rows alternate in the fused tensor, and plain tensors are [experts, in, out].
  bool interleaved = false;
  std::string module = "experts";
  std::string older_gate_up = {};
  std::string older_down = {};
  GatedNames names = {};  // of experts that are modules
};

struct ExpertMatrices {
  std::vector<WeightMatrix> gate_up;  // expert 0's gate and up, then expert 1's, and so on
  std::vector<WeightMatrix> down;
};

class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Which of `names.modules` this checkpoint uses.
  virtual std::string locate_decoder(const DecoderNames& names) = 0;

  // Whether files hold the module's weight.
  [[nodiscard]] virtual bool stores(const std::string& module) const = 0;
  virtual WeightMatrix matrix(const std::string& module, int64_t rows, int64_t columns, MatrixRole role) = 0;
  virtual std::vector<float> vector(const std::string& name, const TensorShape& shape, VectorRole role) = 0;
  // [vocabulary, top_k]: the experts that each token goes to.
  virtual std::vector<int32_t> expert_table(const std::string& name, int64_t vocabulary, int64_t top_k,
                                            int64_t experts) = 0;
  // `prefix` is such as "model.layers.N.mlp.".
  virtual ExpertMatrices experts(const std::string& prefix, const ExpertTensors& experts, int64_t hidden) = 0;
  // For a model whose config ties the head to the embedding: a head that the files hold all the same, if it
  // differs.
  virtual std::optional<WeightMatrix> untied_head(const WeightMatrix& embedding) = 0;

  // `attention` is "model.layers.N.self_attn.".
  virtual KvScales kv_scales(const std::string& attention, int64_t kv_heads) = 0;

  // What the config says, as QuantizationScheme::quantizes_input_of().
  virtual bool quantizes_input_of(std::string_view module) = 0;

  // Adds warnings, kv_scale_fault, checkpoint_bytes and release to the finished model.
  virtual void finish(Model& model) = 0;
};

std::unique_ptr<WeightSource> stored_source(const std::filesystem::path& folder, QuantizationScheme scheme);
std::unique_ptr<WeightSource> generated_source(int64_t layers, QuantizationScheme scheme,
                                               WeightFormat plain_format);

// Asks `take(module, expert, rows, columns, role)` for experts that are each a module of their own.
template <class Take>
ExpertMatrices separate_experts(const std::string& prefix, const ExpertTensors& experts, int64_t hidden,
                                Take take) {
  ExpertMatrices matrices;
  for (int64_t expert = 0; expert < experts.count; ++expert) {
    const std::string module = prefix + experts.module + '.' + std::to_string(expert) + '.';
    for (const std::string_view projection : {experts.names.gate, experts.names.up}) {
      matrices.gate_up.push_back(
          take(module + std::string(projection), expert, experts.width, hidden, MatrixRole::kReadsResidual));
    }
    matrices.down.push_back(take(module + std::string(experts.names.down), expert, hidden, experts.width,
                                 MatrixRole::kWritesResidual));
  }
  return matrices;
}

}  // namespace nybble
