#include "tests/engine/tiny_model.h"

#include <cmath>
#include <numeric>

#include "nybble/models/blocks/blocks.h"
#include "nybble/models/blocks/delta_net.h"
#include "nybble/models/quantize_weights.h"
#include "tests/support/host_matrix.h"

namespace nybble::test {
namespace {

using enum WeightFormat;

constexpr int64_t kWidth = 64;

// Unlike those of --load-format dummy, its layers change the residual as much as the embedding does.
class TinySource final : public WeightSource {
 public:
  std::string locate_decoder(const DecoderNames& names) override { return names.modules.front(); }
  [[nodiscard]] bool stores(const std::string& /*module*/) const override { return false; }
  std::optional<WeightMatrix> untied_head(const WeightMatrix& /*embedding*/) override { return std::nullopt; }
  KvScales kv_scales(const std::string& /*attention*/, int64_t /*kv_heads*/) override { return {}; }
  bool quantizes_input_of(std::string_view /*module*/) override { return false; }
  void finish(Model& /*model*/) override {}
  std::vector<int32_t> expert_table(const std::string& name, int64_t /*vocabulary*/, int64_t /*top_k*/,
                                    int64_t /*experts*/) override {
    fail("the tiny model has no ", name);
  }

  WeightMatrix matrix(const std::string& module, int64_t rows, int64_t columns, MatrixRole role) override {
    const bool is_projection = role == MatrixRole::kReadsResidual || role == MatrixRole::kWritesResidual;
    WeightFormat format = is_projection && module.find(".mlp.") != std::string::npos ? kMxfp4 : kBFloat16;
    if (module.ends_with("0.self_attn.q_proj") || module.ends_with("o_proj") ||
        module.find(".experts.") != std::string::npos ||
        module.find("1.mlp.shared_expert.") != std::string::npos)
      format = kNvfp4;
    return WeightMatrix::generated(module + ".weight", format, rows, columns,
                                   {++seed_, 0.7F / std::sqrt(static_cast<float>(columns))});
  }

  std::vector<float> vector(const std::string& /*name*/, const TensorShape& shape, VectorRole role) override {
    // A recurrent layer forgets slowly, so that a wrong state shows.
    if (role == VectorRole::kLogDecayRate) return random_matrix(1, shape.at(0), ++seed_, 0.3F, -4.5F).values;
    if (role == VectorRole::kConvolution)
      return random_matrix(shape.at(0), shape.at(2), ++seed_, 0.5F).values;
    return random_matrix(1, shape.at(0), ++seed_, 0.1F, 1).values;
  }

  ExpertMatrices experts(const std::string& prefix, const ExpertTensors& experts, int64_t hidden) override {
    return separate_experts(prefix, experts, hidden,
                            [&](const std::string& name, int64_t, int64_t rows, int64_t columns,
                                MatrixRole role) { return matrix(name, rows, columns, role); });
  }

 private:
  uint64_t seed_ = 0;
};

void record_drafter(Trunk trunk, int window) {
  const DecoderSettings& decoder = *trunk.decoder;
  const Scope scope = trunk.root / "drafter";
  Program& program = scope.program();
  DrafterProgram drafter;
  for (int32_t token = 0; token < decoder.vocabulary; ++token) {
    if (token % 3 != 2) drafter.token_ids.push_back(token);
  }
  drafter.intake = program.record_apart([&] { drafter.state = trunk.last.read(trunk.final_norm); }).body;
  drafter.pass = program.record_apart([&] {
    PlainResidual residual(look_up(program, WeightId{0}, decoder.embedding_multiplier), decoder);
    residual.add(drafter.state);
    AttentionSettings attention = decoder.attention;
    attention.window = window;
    residual.add(attend(scope / "self_attn", residual.read(scope / "input_layernorm"), attention));
    drafter.next_state = residual.finish(scope / "norm");
    project_logits(scope, drafter.next_state,
                   scope.projections(WeightKind::kHead, {"lm_head"}, std::ssize(drafter.token_ids),
                                     decoder.hidden, MatrixRole::kHead),
                   std::ssize(drafter.token_ids));
  });
  program.drafter = std::move(drafter);
}

}  // namespace

Model tiny_model(TinyShape shape) {
  DecoderSettings decoder{.vocabulary = shape.vocabulary,
                          .hidden = 128,
                          .layers = shape.layers,
                          .max_positions = shape.max_positions,
                          .norm_epsilon = 1e-6F,
                          .tied_head = shape.tied_head,
                          .embedding_multiplier = 12,
                          .attention = {.heads = {4, 2, 64}, .scale = 0.125F, .norm_epsilon = 1e-6F}};
  for (int pair = 0; pair < 32; ++pair)
    decoder.attention.rope_frequencies.push_back(std::pow(0.75F, static_cast<float>(pair)));

  Model model{.architecture = "tiny"};
  if (shape.is_hybrid) model.end_tokens = {kTinyEndToken};
  TinySource source;
  const std::function<WeightSource&()> open_source = [&]() -> WeightSource& { return source; };
  const auto attention = [&](const Scope& layer, int64_t index, Value input) {
    if (shape.is_hybrid && index % 2 == 0)
      return gated_delta_net(layer / "linear_attn", input, {{1, 2, 128, 128}, decoder.norm_epsilon});
    AttentionSettings settings = decoder.attention;
    settings.window = index == 0 ? 24 : 0;
    settings.sinks = index == 0;
    settings.head_norms = index > 0;
    return attend(layer / "self_attn", input, settings);
  };
  const auto feed_forward = [&](const Scope& layer, int64_t index, Value input) {
    if (index == 0 || !shape.has_experts) return gated_mlp(layer / "mlp", input, {kWidth});
    return mix_experts(
        layer / "mlp", input,
        {.tensors = {8, kWidth}, .top_k = 2, .router = "gate", .shared_width = shape.is_hybrid ? kWidth : 0});
  };
  const Trunk trunk = record_decoder(Scope(model, open_source), decoder, attention, feed_forward);
  if (shape.has_drafter) record_drafter(trunk, shape.is_hybrid ? 0 : 10);
  quantize_weights(model, {});
  return model;
}

double logprob_of(std::span<const float> logits, int64_t token) {
  const double total = std::transform_reduce(logits.begin(), logits.end(), 0.0, std::plus(),
                                             [](double logit) { return std::exp(logit); });
  return logits[token] - std::log(total);
}

std::vector<int64_t> random_prompt(int64_t length, uint64_t seed) {
  std::vector<int64_t> prompt(length);
  for (int64_t index = 0; index < length; ++index) {
    prompt[index] = static_cast<int64_t>(random_bits(seed, index) % kTinyVocabulary);
  }
  return prompt;
}

}  // namespace nybble::test
