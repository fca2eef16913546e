// The parts of a decoder layer. Like a Linear, each is constructed to plan, then loaded, then run.
// A block starts with its norm, and writes StepBuffers::update.
#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "nybble/layers/linear.h"
#include "nybble/layers/moe.h"
#include "nybble/models/activation_choice.h"
#include "nybble/models/decoder_memory.h"
#include "nybble/models/decoder_plan.h"
#include "nybble/models/model.h"

namespace nybble {

// Called once a layer's router is queued, with its float32 [tokens, experts] logits in device memory.
using RoutingObserver = std::function<void(const MoeOp&, const MatrixView& router_logits)>;

namespace detail {

// What blocks are planned with. Each adds its operations and bytes to `plan` as it is constructed.
struct Planning {
  const DeviceDescription& device;
  PlanOptions options;
  DecoderPlan& plan;
  ActivationChooser& chooser;
  bool fuse = true;  // see DecoderOptions

  template <class Op>
  Operation<Op> operation(std::string_view role, const Op& op) const {
    Operation<Op> planned(op, device, options);
    plan.add(role, planned.plan());
    return planned;
  }

  [[nodiscard]] Linear linear(std::string_view role, WeightStack weights,
                              std::optional<AddNormOp> norm = {}) const;
};

// A short float32 vector, such as a norm's weights. An empty one has a null address.
class Parameters {
 public:
  Parameters(std::vector<float> values, const Planning& planning);

  void load(Arena& arena) { address_ = arena.store<float>(std::exchange(values_, {})); }
  [[nodiscard]] const float* address() const { return address_; }

 private:
  std::vector<float> values_;
  const float* address_ = nullptr;
};

// Adds the last block's update to the residual, normalises the sum, and takes a block's first product of it.
class NormedLinear {
 public:
  NormedLinear(std::string_view role, std::vector<float> norm_weight, WeightStack weights, const Model& model,
               const Planning& planning);

  void load(Arena& arena, const PackObserver& observer);
  // It fills in the norm's weight, and its output, which is StepBuffers::normed.
  void run(const StepBuffers& step, AddNormOp::Arguments norm, const MatrixView& output) const;

  [[nodiscard]] const WeightShape& shape() const { return linear_.op().weight; }

 private:
  std::string_view role_;
  Parameters norm_weight_;
  std::optional<Operation<AddNormOp>> norm_;  // unless it is fused into linear_
  Linear linear_;
};

// Works on `count` rows of the step only, and writes them to the top of StepBuffers::normed.
class FinalNorm {
 public:
  FinalNorm(Model& model, const Planning& planning);

  void load(Arena& arena) { weight_.load(arena); }
  void run(const StepBuffers& step, const int32_t* rows, int64_t count) const;

 private:
  Parameters weight_;
  Operation<AddNormOp> operation_;
};

class AttentionBlock {
 public:
  // Takes what it needs out of `weights`.
  AttentionBlock(LayerWeights& weights, const Model& model, const Planning& planning);

  void load(Arena& arena, const PackObserver& observer);
  void run(const StepBuffers& step, const RaggedBatch& batch, KvCacheView cache,
           const float* rope_frequencies, bool has_update) const;

  [[nodiscard]] const AttentionOp& op() const { return prompt_attention_.op(); }

 private:
  void attend(const StepBuffers& step, const RopeOp::Arguments& rope) const;

  NormedLinear first_qkv_;
  std::vector<Linear> other_qkv_;  // if q, k and v are not one stack
  Parameters query_norm_;
  Parameters key_norm_;
  Parameters sinks_;
  KvScales kv_scales_;
  Operation<RopeOp> rope_;
  // A step's one-token runs share no keys, and its prompts' tokens do, so each kind gets its own kernel.
  Operation<AttentionOp> decode_attention_;
  Operation<AttentionOp> prompt_attention_;
  std::optional<Operation<AttentionOp>>
      rope_attention_;  // does the work of those three in a step of one token
  Linear output_;
};

class DenseMlpBlock {
 public:
  DenseMlpBlock(std::vector<float> norm, DenseMlpWeights weights, const Model& model,
                const Planning& planning);

  void load(Arena& arena, const PackObserver& observer);
  void run(const StepBuffers& step, const RoutingObserver& observer) const;
  void widen(ActivationShape& shape) const;

 private:
  NormedLinear gate_up_;
  std::optional<Operation<SiluAndMulOp>> activation_;  // unless it is fused into gate_up_
  Linear down_;
};

class MoeBlock {
 public:
  MoeBlock(std::vector<float> norm, MoeWeights weights, const Model& model, const Planning& planning);

  void load(Arena& arena, const PackObserver& observer);
  void run(const StepBuffers& step, const RoutingObserver& observer) const;
  void widen(ActivationShape& shape) const;

 private:
  NormedLinear router_;
  Moe experts_;
};

}  // namespace detail
}  // namespace nybble
