// Where a model's weights come from: a checkpoint's files, or a seed.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nybble/checkpoint/quantization_scheme.h"
#include "nybble/checkpoint/safetensors.h"
#include "nybble/models/blueprint.h"

namespace nybble {

constexpr std::string_view kEmbeddingModule = "model.embed_tokens";
constexpr std::string_view kHeadModule = "lm_head";

// A projection reads the residual stream (q, k, v, gate, up) or writes to it (o, down).
enum class MatrixRole : uint8_t { kEmbedding, kHead, kRouter, kReadsResidual, kWritesResidual };
enum class VectorRole : uint8_t { kNorm, kFinalNorm, kBias };  // sinks count as biases

struct ExpertMatrices {
  std::vector<WeightMatrix> gate_up;  // expert 0's gate and up, then expert 1's, and so on
  std::vector<WeightMatrix> down;
};

class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Whether files hold the module's weight.
  [[nodiscard]] virtual bool stores(const std::string& module) const = 0;
  virtual WeightMatrix matrix(const std::string& module, int64_t rows, int64_t columns, MatrixRole role) = 0;
  virtual std::vector<float> vector(const std::string& name, const TensorShape& shape, VectorRole role) = 0;
  // `layer` is "model.layers.N.".
  virtual ExpertMatrices experts(const std::string& layer, const ExpertBlueprint& experts,
                                 int64_t hidden) = 0;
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
std::unique_ptr<WeightSource> generated_source(const Blueprint& blueprint, QuantizationScheme scheme,
                                               WeightFormat plain_format);

// Asks `take(module, expert, rows, columns, role)` for experts that are each a module of their own.
template <class Take>
ExpertMatrices separate_experts(const std::string& layer, const ExpertBlueprint& experts, int64_t hidden,
                                Take take) {
  ExpertMatrices matrices;
  for (int64_t expert = 0; expert < experts.count; ++expert) {
    const std::string module = layer + experts.module + '.' + std::to_string(expert);
    for (const char* projection : {".gate_proj", ".up_proj"}) {
      matrices.gate_up.push_back(
          take(module + projection, expert, experts.width, hidden, MatrixRole::kReadsResidual));
    }
    matrices.down.push_back(
        take(module + ".down_proj", expert, hidden, experts.width, MatrixRole::kWritesResidual));
  }
  return matrices;
}

}  // namespace nybble
