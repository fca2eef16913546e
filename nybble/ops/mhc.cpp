#include "nybble/ops/mhc.h"

#include "nybble/ops/checker.h"

namespace nybble {
namespace {

constexpr int kMostSinkhornIterations = 1000;

std::string describe_shape(const MhcShape& shape) {
  return concat(name_of(shape.dtype), ", ", kMhcStreams, " streams of ", shape.hidden);
}

class MhcChecker : public Checker {
 public:
  MhcChecker(std::string_view operation, const DeviceDescription& device, int64_t tokens)
      : Checker(operation, device), tokens_(tokens) {}

  void settings(const MhcSettings& settings) const {
    for (const auto& [name, epsilon] :
         {std::pair("rms_epsilon", settings.rms_epsilon), std::pair("pre_epsilon", settings.pre_epsilon),
          std::pair("sinkhorn_epsilon", settings.sinkhorn_epsilon),
          std::pair("norm_epsilon", settings.norm_epsilon)}) {
      that(std::isfinite(epsilon) && epsilon >= 0, name, " must be finite and not negative, not ", epsilon);
    }
    that(std::isfinite(settings.post_scale), "post_scale must be finite, not ", settings.post_scale);
    that(settings.sinkhorn_iterations >= 1 && settings.sinkhorn_iterations <= kMostSinkhornIterations,
         "sinkhorn_iterations must be from 1 to ", kMostSinkhornIterations, ", not ",
         settings.sinkhorn_iterations);
  }

  void floats(std::string_view name, const MatrixView& view, int64_t columns) const {
    matrix(name, view, tokens_, columns, DType::kFloat32);
  }

  void mixing(const MhcMixing& mixing) const {
    floats("mixing.post", mixing.post, kMhcStreams);
    floats("mixing.combination", mixing.combination, kMhcPairs);
  }

  void streams(std::string_view name, const MatrixView& view, const MhcShape& shape, int count) const {
    that(shape.hidden >= 1, "hidden must be at least 1, not ", shape.hidden);
    aligned_matrix(name, view, tokens_, count * shape.hidden, shape.dtype);
  }

  void weights(const MhcWeights& weights, const MhcShape& shape) const {
    aligned_pointer("weights.projection", weights.projection);
    pointer("weights.scales", weights.scales);
    pointer("weights.bases", weights.bases);
    if (weights.norm.data != nullptr) {
      aligned_matrix("weights.norm", weights.norm, 1, shape.hidden, weights.norm.dtype);
    }
  }

  void pre(const MhcPreOp::Arguments& arguments, const MhcShape& shape) const {
    streams("residual", arguments.residual, shape, kMhcStreams);
    weights(arguments.weights, shape);
    mixing(arguments.mixing);
    streams("layer_input", arguments.layer_input, shape, 1);
  }

  void post(const MhcPostOp::Arguments& arguments, const MhcShape& shape) const {
    streams("residual", arguments.residual, shape, kMhcStreams);
    streams("layer_output", arguments.layer_output, shape, 1);
    mixing(arguments.mixing);
    streams("output", arguments.output, shape, kMhcStreams);
    that(tokens_ == 0 || arguments.output.data != arguments.residual.data, "output must not be residual");
  }

 private:
  int64_t tokens_;
};

}  // namespace

std::string MhcPreOp::describe() const { return describe_shape(shape); }
std::string MhcPostOp::describe() const { return describe_shape(shape); }
std::string MhcPostPreOp::describe() const { return describe_shape(shape); }
std::string MhcHeadOp::describe() const { return describe_shape(shape); }
std::string MhcSinkhornOp::describe() const { return concat(settings.sinkhorn_iterations, " iterations"); }

void MhcPreOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const MhcChecker check(kName, device, arguments.tokens());
  check.settings(settings);
  check.pre(arguments, shape);
}

void MhcPostOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  MhcChecker(kName, device, arguments.tokens()).post(arguments, shape);
}

void MhcPostPreOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const MhcChecker check(kName, device, arguments.tokens());
  check.settings(settings);
  check.post(arguments.post, shape);
  check.pre(arguments.pre(), shape);
}

void MhcHeadOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const MhcChecker check(kName, device, arguments.tokens());
  check.settings(settings);
  MhcChecker(kName, device, arguments.residual.rows)
      .streams("residual", arguments.residual, shape, kMhcStreams);
  check.weights(arguments.weights, shape);
  check.streams("output", arguments.output, shape, 1);
}

void MhcSinkhornOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const MhcChecker check(kName, device, arguments.tokens());
  check.settings(settings);
  check.floats("mixes", arguments.mixes, kMhcMixes);
  check.pointer("scales", arguments.scales);
  check.pointer("bases", arguments.bases);
  check.floats("pre", arguments.pre, kMhcStreams);
  check.mixing(arguments.mixing);
}

}  // namespace nybble
