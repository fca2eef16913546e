// A model as data: its program and what the engine must know besides, whatever the family or checkpoint
// dialect.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nybble/models/shard.h"
#include "nybble/program/program.h"

namespace nybble {

enum class DrafterKind : uint8_t { kMtp, kEagle3 };

struct DrafterOptions {
  DrafterKind kind = DrafterKind::kMtp;
  // The folder of an EAGLE-3 head. With generated weights it may be empty, for one of the usual proportions.
  std::string location = {};
  bool exact = false;  // its plain weights stay so, which makes a draft slower
};

class WeightSource;

// A drafter while open_model() records it.
struct DrafterRequest {
  DrafterOptions options;
  bool generate_weights = false;
  std::optional<size_t> first_weight = {};    // the program's weights from here on are the drafter's
  std::shared_ptr<WeightSource> source = {};  // if it has a checkpoint of its own
};

// Names and shapes are checked, but no matrix has been read yet: they point into mapped files or are
// generated.
struct Model {
  std::string architecture;
  int64_t vocabulary = 0;
  int64_t layers = 0;
  std::optional<int64_t> layer_limit = {};  // ModelOptions::num_hidden_layers
  std::optional<DrafterRequest> drafter_request = {};
  Shard shard = {};  // that the program is of
  int64_t max_positions = 0;
  Program program = {};
  std::vector<int32_t> end_tokens = {};  // from config.json and generation_config.json
  bool asks_for_fp8_kv_cache = false;
  bool has_latent_cache = false;  // which is FP8 by its own rule, unless bf16 is asked for
  // Why the layers' KV scales cannot be used, if so. It matters only to a KV format that has tensor scales.
  std::optional<std::string> kv_scale_fault = {};

  std::vector<std::string> warnings = {};
  int64_t checkpoint_bytes = 0;  // of the tensors that the model uses, as stored

  // Keeps the files mapped. Call it once a matrix is packed, so that its pages leave the process.
  PackObserver release = {};
};

struct ModelOptions {
  bool generate_weights = false;                   // from the config alone
  std::optional<WeightFormat> quantize;            // for plain MLP and expert projections
  std::optional<WeightFormat> quantize_attention;  // for plain q, k, v and o; bf16 leaves them so
  std::optional<WeightFormat> quantize_head;       // for a plain output head

  std::optional<int64_t> num_hidden_layers;  // only the first so many, to time a model that does not fit
  std::optional<DrafterOptions> drafter = {};

  std::optional<int64_t> tensor_parallel_size = {};  // how many ranks share the model
  bool enable_expert_parallel = false;
  int64_t rank = 0;  // whose share is opened

  // What plain attention projections become. Beside experts they are few of the weights, but in FP4 they
  // cause most of the loss.
  [[nodiscard]] std::optional<WeightFormat> attention_format(bool has_experts) const {
    if (quantize_attention) return quantize_attention;
    return has_experts && quantize && is_fp4(*quantize) ? WeightFormat::kFp8 : quantize;
  }
};

// `location` is a folder, or the name of a built-in config when weights are generated.
Model open_model(const std::string& location, const ModelOptions& options);

std::vector<std::string> built_in_models();

}  // namespace nybble
