#include "tests/engine/tiny_model.h"

#include <cmath>

#include "tests/support/host_matrix.h"
#include "tests/support/weights.h"

namespace nybble::test {
namespace {

using enum WeightFormat;

constexpr int64_t kHidden = 128;
constexpr int64_t kWidth = 64;
constexpr int64_t kExperts = 8;
constexpr HeadShape kHeads{.query_heads = 4, .kv_heads = 2, .dimension = 64};

class Builder {
 public:
  WeightStack stack(const WeightShape& shape) { return generated_weights(shape, ++seed_).stack; }
  std::vector<float> near_one(int64_t size) { return random_matrix(1, size, ++seed_, 0.1F, 1).values; }

  LayerWeights layer() {
    return {.attention_norm = near_one(kHidden),
            .attention_output = stack({kNvfp4, 1, kHidden, kHeads.query_width()}),
            .mlp_norm = near_one(kHidden)};
  }

  LayerWeights dense_layer() {
    LayerWeights weights = layer();
    weights.qkv = {stack({kNvfp4, 1, kHeads.query_width(), kHidden}),
                   stack({kBFloat16, 1, 2 * kHeads.kv_width(), kHidden})};
    weights.sinks = near_one(kHeads.query_heads);
    weights.window = 24;
    weights.mlp =
        DenseMlpWeights{stack({kMxfp4, 1, 2 * kWidth, kHidden, true}), stack({kMxfp4, 1, kHidden, kWidth})};
    return weights;
  }

  LayerWeights moe_layer() {
    LayerWeights weights = layer();
    weights.qkv = {stack({kBFloat16, 1, kHeads.query_width() + 2 * kHeads.kv_width(), kHidden})};
    weights.query_norm = near_one(kHeads.dimension);
    weights.key_norm = near_one(kHeads.dimension);
    weights.mlp = MoeWeights{.router = stack({kBFloat16, 1, kExperts, kHidden}),
                             .gate_up = stack({kNvfp4, kExperts, 2 * kWidth, kHidden, true}),
                             .down = stack({kNvfp4, kExperts, kHidden, kWidth}),
                             .settings = {.top_k = 2}};
    return weights;
  }

 private:
  uint64_t seed_ = 0;
};

}  // namespace

Model tiny_model(int64_t max_positions) {
  Builder build;
  Model model{.architecture = "tiny",
              .vocabulary = kTinyVocabulary,
              .hidden = kHidden,
              .max_positions = max_positions,
              .heads = kHeads,
              .norm_epsilon = 1e-6F,
              .attention_scale = 0.125F,
              .embedding_multiplier = 12,
              .embedding = build.stack({kBFloat16, 1, kTinyVocabulary, kHidden}),
              .layers = {build.dense_layer(), build.moe_layer()},
              .final_norm = build.near_one(kHidden),
              .head = build.stack({kBFloat16, 1, kTinyVocabulary, kHidden})};
  for (int pair = 0; pair < kHeads.dimension / 2; ++pair) {
    model.rope_frequencies.push_back(std::pow(0.75F, static_cast<float>(pair)));
  }
  return model;
}

Model tiny_dense_model() {
  Model model = tiny_model();
  model.layers[1].mlp = model.layers[0].mlp;
  return model;
}

std::vector<int64_t> random_prompt(int64_t length, uint64_t seed) {
  std::vector<int64_t> prompt(length);
  for (int64_t index = 0; index < length; ++index) {
    prompt[index] = static_cast<int64_t>(random_bits(seed, index) % kTinyVocabulary);
  }
  return prompt;
}

}  // namespace nybble::test
