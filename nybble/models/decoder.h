#pragma once

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "nybble/models/decoder_blocks.h"

namespace nybble {

// Called as slow work advances. An exception that it throws stops the work.
using Progress = std::function<void(int64_t done, int64_t total)>;

struct DecoderOptions {
  PlanOptions plan;            // max_tokens is the most in one step
  int64_t max_logit_rows = 1;  // the most that one compute_logits() takes
  ActivationRequest activations = ActivationRequest::kAuto;
  // If false, what can run as separate operations does: the norms, q, k and v, RoPE, and a
  // dense MLP's activation.
  bool fuse = true;
  std::optional<KvFormat> kv_format = {};  // by default, what the checkpoint asks for
};

// The tokens of one step. Pointers are device memory.
struct DecoderInput {
  int64_t tokens = 0;
  const int32_t* token_ids = nullptr;  // [tokens]
  RaggedBatch batch;
  const int32_t* draws = nullptr;   // see EmbeddingOp
  std::string_view only_role = {};  // for profiling: the operations of other roles are left out
};

// The transformer that every model family runs on. Constructing it only plans, which needs no device.
// Once it is loaded, forward(), compute_logits() and sample() queue kernel launches and nothing else, and all
// that varies between steps of one shape is read from device memory, so a graph can capture them.
class Decoder {
 public:
  Decoder(Model model, const DeviceDescription& device, const DecoderOptions& options);

  [[nodiscard]] const DecoderPlan& plan() const { return plan_; }
  [[nodiscard]] int64_t vocabulary() const { return activation_shape_.vocabulary; }
  [[nodiscard]] int64_t max_logit_rows() const { return activation_shape_.logit_rows; }
  [[nodiscard]] bool has_experts() const { return activation_shape_.experts > 0; }
  // What attention reads from the cache for the last of `context` tokens.
  [[nodiscard]] int64_t kv_bytes_read(int64_t context) const;

  // Allocates everything, then packs the weights. `progress` counts their bytes as the model stores them.
  // `device` must outlive the decoder.
  void load(Device& device, int64_t kv_pages, const Progress& progress = {});

  // Runs every layer, and writes the step's keys and values to the cache.
  void forward(const DecoderInput& input, const RoutingObserver& observer = {}) const;

  // Fills logits(count) from `count` rows of the step that forward() last took. Ask for a row only once a
  // step. `rows` is device memory; null means every row.
  void compute_logits(const DecoderInput& input, const int32_t* rows, int64_t count) const;
  // Float32 [count, vocabulary], in device memory.
  [[nodiscard]] MatrixView logits(int64_t count) const { return activations_.logits.slice_rows(0, count); }

  void sample(const SampleOp::Arguments& arguments) const { sampler_.run(arguments, activations_.context); }

 private:
  struct Layer {
    detail::AttentionBlock attention;
    std::variant<detail::DenseMlpBlock, detail::MoeBlock> mlp;
  };

  struct Memory {
    Arena weights;
    Arena activations;
    KvCache kv_cache;
  };

  static std::vector<Layer> plan_layers(Model& model, const detail::Planning& planning);
  Decoder(Model& model, const DeviceDescription& device, const PlanOptions& step, const PlanOptions& logits,
          ActivationChooser chooser, KvFormat kv_format, bool fuse);
  [[nodiscard]] StepBuffers buffers_for(const DecoderInput& input) const;
  void pack_weights(Arena& arena, const PackObserver& observer);

  DecoderPlan plan_;  // first, because the members below add to it as they are constructed
  int64_t source_bytes_;
  PackObserver release_;
  WeightStack embedding_source_;
  bool tied_head_;

  Operation<EmbeddingOp> embedding_;
  detail::Parameters rope_frequencies_;
  std::vector<Layer> layers_;
  detail::FinalNorm final_norm_;
  Linear head_;
  Operation<SampleOp> sampler_;

  ActivationShape activation_shape_;
  KvCacheShape kv_shape_;
  std::optional<Memory> memory_;
  PackedWeight embedding_table_;
  StepBuffers activations_;
};

}  // namespace nybble
