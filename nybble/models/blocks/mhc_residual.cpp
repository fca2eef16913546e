#include "nybble/models/blocks/mhc_residual.h"

#include "nybble/ops/mhc.h"

namespace nybble {
namespace {

class MixerVectors {
 public:
  MixerVectors(const Scope& mixer, const Scope& norm, int64_t hidden, Height height) : hidden_(hidden) {
    const bool head = height == Height::kLogitRows;
    const int64_t mixes = head ? kMhcStreams : kMhcMixes;
    const auto add = [&](std::string_view suffix, const TensorShape& shape, VectorRole role) {
      return mixer.program().add_vector(mixer.source().vector(concat(mixer.name(), suffix), shape, role));
    };
    projection_ = add("_fn", {mixes, kMhcStreams * hidden}, VectorRole::kMixingProjection);
    scales_ = add("_scale", {head ? 1 : 3}, VectorRole::kMixingScale);
    bases_ = add("_base", {mixes}, VectorRole::kMixingBase);
    norm_ = norm.program().add_vector(
        norm.norm_factors(hidden, head ? VectorRole::kFinalNorm : VectorRole::kNorm));
  }

  [[nodiscard]] MhcWeights in(const Frame& frame) const {
    return {frame.vector(projection_), frame.vector(scales_), frame.vector(bases_),
            MatrixView::dense(const_cast<float*>(frame.vector(norm_)), DType::kFloat32, 1, hidden_)};
  }

 private:
  int64_t hidden_;
  VectorId projection_;
  VectorId scales_;
  VectorId bases_;
  VectorId norm_;
};

template <class Op>
auto projecting_op(int64_t hidden, const MhcSettings& settings) {
  return [=](const Target& target) { return Op{{hidden, target.activation_dtype}, settings}; };
}

}  // namespace

Value MhcResidual::read(const Scope& mixer, const Scope& norm) {
  Program& program = mixer.program();
  const int64_t hidden = streams_.columns / kMhcStreams;
  const MixerVectors vectors(mixer, norm, hidden, Height::kTokens);
  const Mixing mixing{&program, program.add_value(kMhcStreams, Precision::kFloat32),
                      program.add_value(kMhcPairs, Precision::kFloat32)};
  const Value output = program.add_value(hidden);
  const auto arguments = [=, streams = streams_](const MhcPreOp&, Frame& frame) {
    return MhcPreOp::Arguments{frame.read(streams),
                               vectors.in(frame),
                               {frame.write(mixing.post), frame.write(mixing.combination)},
                               frame.write(output)};
  };
  program.body.emplace_back("mhc_pre", Call<MhcPreOp>{projecting_op<MhcPreOp>(hidden, settings_), arguments});
  mixing_ = mixing;
  return output;
}

void MhcResidual::add(Value update) {
  if (!mixing_) fail("mHC can add only the output of a block that has read the streams");
  Program& program = *mixing_->program;
  const Value before = std::exchange(streams_, program.add_value(streams_.columns));
  const auto op = [=](const Target& target) { return MhcPostOp{{update.columns, target.activation_dtype}}; };
  const auto arguments = [=, mixing = *mixing_, after = streams_](const MhcPostOp&, Frame& frame) {
    return MhcPostOp::Arguments{frame.read(update),
                                frame.read(before),
                                {frame.read(mixing.post), frame.read(mixing.combination)},
                                frame.write(after)};
  };
  program.body.emplace_back("mhc_post", Call<MhcPostOp>{op, arguments});
  mixing_.reset();
}

Value MhcResidual::finish(const Scope& mixer, const Scope& norm) const {
  Program& program = mixer.program();
  const int64_t hidden = streams_.columns / kMhcStreams;
  const MixerVectors vectors(mixer, norm, hidden, Height::kLogitRows);
  const Value output = program.add_value(hidden, Precision::kActivation, Height::kLogitRows);
  const auto arguments = [=, streams = streams_](const MhcHeadOp&, Frame& frame) {
    return MhcHeadOp::Arguments{frame.read(streams), vectors.in(frame), frame.write(output),
                                frame.step().logit_rows};
  };
  program.head.emplace_back("mhc_head",
                            Call<MhcHeadOp>{projecting_op<MhcHeadOp>(hidden, settings_), arguments});
  return output;
}

}  // namespace nybble
