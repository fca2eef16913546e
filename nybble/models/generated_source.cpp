// Random weights that behave like trained ones where speed depends on it. With every matrix at one scale,
// hidden states collapse toward a common vector and all tokens pick the same experts. Here the embedding
// dominates the residual stream to the last layer, so routing depends on the token and is close to uniform.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "nybble/models/weight_source.h"

namespace nybble {
namespace {

constexpr float kResidualGrowth = 0.25F;  // all layers' updates together, against an embedding of 1
constexpr float kBiasDeviation = 0.002F;
constexpr float kLogitDeviation = 2;
constexpr int64_t kMaxVectorValues = 1 << 27;  // these are real memory, even when only planning

uint64_t seed_of(std::string_view name) {
  uint64_t seed = 0;
  for (const char character : name) seed = random_bits(seed, static_cast<uint8_t>(character));
  return seed;
}

std::vector<float> random_signs(uint64_t seed, int64_t count, float size) {
  std::vector<float> values(count);
  for (int64_t first = 0; first < count; first += 64) {
    uint64_t signs = random_bits(seed, first);
    for (int64_t index = first; index < std::min(first + 64, count); ++index, signs >>= 1) {
      values[index] = size * (static_cast<float>(signs & 1) * 2 - 1);
    }
  }
  return values;
}

// The logarithms of numbers that are spread evenly, on that scale, from `least` to `greatest`.
std::vector<float> random_logarithms(uint64_t seed, int64_t count, float least, float greatest) {
  std::vector<float> values(count);
  for (int64_t index = 0; index < count; ++index)
    values[index] = std::lerp(std::log(least), std::log(greatest), random_unit(seed, index));
  return values;
}

class GeneratedSource final : public WeightSource {
 public:
  GeneratedSource(int64_t layers, QuantizationScheme scheme, WeightFormat plain_format)
      : scheme_(std::move(scheme)),
        plain_format_(plain_format),
        update_deviation_(kResidualGrowth / std::sqrt(2 * static_cast<float>(layers))) {}

  std::string locate_decoder(const DecoderNames& names) override { return names.modules.front(); }
  [[nodiscard]] bool stores(const std::string&) const override { return false; }
  std::optional<WeightMatrix> untied_head(const WeightMatrix&) override { return std::nullopt; }
  KvScales kv_scales(const std::string&, int64_t) override { return {}; }

  WeightMatrix matrix(const std::string& module, int64_t rows, int64_t columns, MatrixRole role) override {
    const bool always_plain = role == MatrixRole::kEmbedding || role == MatrixRole::kRouter;
    return generate(module, always_plain ? plain_format_ : format_of(module), rows, columns, role);
  }

  std::vector<float> vector(const std::string& name, const TensorShape& shape, VectorRole role) override {
    const int64_t count = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    count_in_memory(count);
    bytes_ +=
        value_bytes(role == VectorRole::kMixingProjection ? WeightFormat::kFloat32 : plain_format_, count);
    const uint64_t seed = seed_of(name);
    switch (role) {
      case VectorRole::kNorm:
      case VectorRole::kMixingScale:
        break;
      case VectorRole::kFinalNorm:  // signs stop a tied head from always predicting the token that it was
                                    // given
        return random_signs(seed, count, kLogitDeviation / std::sqrt(static_cast<float>(count)));
      case VectorRole::kBias:
      case VectorRole::kMixingBase:
        return random_signs(seed, count, kBiasDeviation);
      case VectorRole::kConvolution:
      case VectorRole::kMixingProjection:
        return random_signs(seed, count, 1 / std::sqrt(static_cast<float>(shape.back())));
      // The ranges from which such layers start their training: heads remember from 1 to 1000 tokens.
      case VectorRole::kLogDecayRate:
        return random_logarithms(seed, count, 1, 16);
      case VectorRole::kTimeStepBias:  // so far below 0, softplus is close to exp
        return random_logarithms(seed, count, 0.001F, 0.1F);
    }
    std::vector<float> ones(count, 1);
    return ones;
  }

  // A token's choices come from separate ranges of the experts, so they differ.
  std::vector<int32_t> expert_table(const std::string& name, int64_t vocabulary, int64_t top_k,
                                    int64_t experts) override {
    count_in_memory(vocabulary * top_k);
    bytes_ += vocabulary * top_k * int64_t{sizeof(int64_t)};
    const uint64_t seed = seed_of(name);
    std::vector<int32_t> table(vocabulary * top_k);
    for (int64_t index = 0; index < std::ssize(table); ++index) {
      const uint64_t first = index % top_k * experts / top_k;
      const uint64_t end = (index % top_k + 1) * experts / top_k;
      table[index] = static_cast<int32_t>(first + random_bits(seed, index) % (end - first));
    }
    return table;
  }

  ExpertMatrices experts(const std::string& prefix, const ExpertTensors& experts, int64_t hidden) override {
    const std::string first = prefix + experts.module + ".0.";
    const WeightFormat gate_up = format_of(concat(first, experts.names.gate));
    const WeightFormat down = format_of(concat(first, experts.names.down));
    return separate_experts(
        prefix, experts, hidden,
        [&](const std::string& name, int64_t, int64_t rows, int64_t columns, MatrixRole role) {
          return generate(name, role == MatrixRole::kReadsResidual ? gate_up : down, rows, columns, role);
        });
  }

  bool quantizes_input_of(std::string_view module) override { return scheme_.quantizes_input_of(module); }

  void finish(Model& model) override {
    model.checkpoint_bytes = bytes_;
    model.release = [](const WeightMatrix&) {};
  }

 private:
  void count_in_memory(int64_t values) {
    vector_values_ += values;
    require(vector_values_ <= kMaxVectorValues, "config.json describes a model with more than ",
            kMaxVectorValues, " values outside its matrices, which is too large to generate");
  }

  WeightFormat format_of(const std::string& module) {
    return scheme_.format_of(module).value_or(plain_format_);
  }

  WeightMatrix generate(const std::string& module, WeightFormat format, int64_t rows, int64_t columns,
                        MatrixRole role) {
    const bool vocabulary = role == MatrixRole::kEmbedding || role == MatrixRole::kHead;
    float deviation = vocabulary ? 1 : 1 / std::sqrt(static_cast<float>(columns));
    if (role == MatrixRole::kWritesResidual) deviation *= update_deviation_;
    bytes_ += stored_bytes(format, rows * columns);
    WeightMatrix matrix =
        WeightMatrix::generated(module + ".weight", format, rows, columns, {seed_of(module), deviation});
    // So that ranks can cut it only where they could cut the checkpoint's.
    if (format == WeightFormat::kFp8 && scheme_.declares_fp8_blocks())
      matrix.fp8_scales.scales_per_row = fp8_blocks(columns);
    return matrix;
  }

  QuantizationScheme scheme_;
  WeightFormat plain_format_;
  float update_deviation_;
  int64_t bytes_ = 0;
  int64_t vector_values_ = 0;
};

}  // namespace

std::unique_ptr<WeightSource> generated_source(int64_t layers, QuantizationScheme scheme,
                                               WeightFormat plain_format) {
  return std::make_unique<GeneratedSource>(layers, std::move(scheme), plain_format);
}

}  // namespace nybble
