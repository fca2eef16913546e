#include "nybble/bench/fusion.h"
#include "nybble/bench/timing.h"
#include "nybble/bench/workspace.h"
#include "nybble/verify/device_matrix.h"
#include "nybble/verify/relative_error.h"

namespace nybble::bench {
namespace {

class MhcBuffers {
 public:
  MhcBuffers(Device& device, const MhcShape& shape, int64_t tokens)
      : projection_(device, DType::kFloat32, kMhcMixes, shape.residual_columns()),
        scales_(device, DType::kFloat32, 1, 3),
        bases_(device, DType::kFloat32, 1, kMhcMixes),
        norm_(device, shape.dtype, 1, shape.hidden) {
    projection_.randomize(1, 1 / std::sqrt(static_cast<float>(shape.residual_columns())));
    scales_.randomize(2);
    bases_.randomize(3);
    norm_.randomize(4);
    for (std::vector<DeviceMatrix>* side : {&inputs, &outputs}) {
      side->emplace_back(device, shape.dtype, tokens, shape.hidden);
      side->emplace_back(device, shape.dtype, tokens, shape.residual_columns());
      side->emplace_back(device, DType::kFloat32, tokens, kMhcStreams);
      side->emplace_back(device, DType::kFloat32, tokens, kMhcPairs);
    }
  }

  [[nodiscard]] MhcPostPreOp::Arguments arguments() const {
    return {{inputs[0].view(), inputs[1].view(), {inputs[2].view(), inputs[3].view()}, outputs[1].view()},
            {projection_.view().row<float>(0), scales_.view().row<float>(0), bases_.view().row<float>(0),
             norm_.view()},
            {outputs[2].view(), outputs[3].view()},
            outputs[0].view()};
  }

  // Both hold a sublayer's activations, a residual, post weights and a combination.
  std::vector<DeviceMatrix> inputs;
  std::vector<DeviceMatrix> outputs;

 private:
  DeviceMatrix projection_;
  DeviceMatrix scales_;
  DeviceMatrix bases_;
  DeviceMatrix norm_;
};

class MhcCall final : public FusionCall {
 public:
  MhcCall(Device& device, const MhcShape& shape, const PlanOptions& options, bool fused)
      : fused_(fused),
        post_pre_(device, {shape}, options),
        post_(device, {shape}, options),
        pre_(device, {shape}, options),
        tokens_(options.max_tokens),
        buffers_(device, shape, tokens_) {
    uint64_t seed = 5;
    for (DeviceMatrix& input : buffers_.inputs) input.randomize(seed++);
  }

  [[nodiscard]] std::string kernels() const override {
    return fused_ ? concat(post_pre_.kernel()) : concat(post_.kernel(), " + ", pre_.kernel());
  }

  [[nodiscard]] int64_t bytes() const override { return post_pre_.op().bytes(tokens_); }

  void run() const override {
    const MhcPostPreOp::Arguments arguments = buffers_.arguments();
    if (fused_) return post_pre_.run(arguments);
    post_.run(arguments.post);
    pre_.run(arguments.pre());
  }

  [[nodiscard]] double relative_error() const override {
    const std::vector<int64_t> rows = sample_rows(tokens_);
    const std::unique_ptr<Device> reference = open_device("reference");
    MhcBuffers expected(*reference, post_pre_.op().shape, std::ssize(rows));
    for (size_t index = 0; index < expected.inputs.size(); ++index) {
      expected.inputs[index].upload(buffers_.inputs[index].download(rows));
    }
    ReadyOperation<MhcPostPreOp>(*reference, post_pre_.op(), {}).run(expected.arguments());
    double worst = 0;
    for (size_t index = 0; index < expected.outputs.size(); ++index) {
      const double error =
          nybble::relative_error(buffers_.outputs[index].download(rows),
                                 expected.outputs[index].download(sample_rows(std::ssize(rows))));
      if (std::isnan(error) || error > worst) worst = error;
    }
    return worst;
  }

 private:
  bool fused_;
  ReadyOperation<MhcPostPreOp> post_pre_;
  ReadyOperation<MhcPostOp> post_;
  ReadyOperation<MhcPreOp> pre_;
  int64_t tokens_;
  MhcBuffers buffers_;
};

}  // namespace

FusionResult benchmark_mhc(const FusionOptions& options, const TimingProgress& progress) {
  const auto make_call = [&](Device& device, const PlanOptions& plan, bool fused) {
    return std::make_unique<MhcCall>(device, MhcShape{options.width}, plan, fused);
  };
  return time_fusion(options, {"hidden", "tokens", {MhcPostPreOp::kName, MhcPostOp::kName, MhcPreOp::kName}},
                     make_call, progress);
}

}  // namespace nybble::bench
