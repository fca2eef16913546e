#include "nybble/bench/fusion.h"
#include "nybble/bench/timing.h"
#include "nybble/bench/workspace.h"
#include "nybble/verify/device_matrix.h"
#include "nybble/verify/relative_error.h"

namespace nybble::bench {
namespace {

constexpr DType kDType = DType::kBFloat16;
constexpr int64_t kMostExperts = 1024;
constexpr float kGlobalScale = 600;  // suits products of random values, which stay below 3

template <class Element>
Buffer upload(Device& device, const std::vector<Element>& values) {
  const auto bytes = static_cast<int64_t>(values.size() * sizeof(Element));
  Buffer buffer = device.allocate(bytes, "the benchmark's experts");
  device.upload(buffer.get(), values.data(), bytes);
  return buffer;
}

// Rows shared evenly among the experts, which all have the same global scale.
class QuantizedRows {
 public:
  QuantizedRows(Device& device, const BlockScaledShape& shape, int64_t rows)
      : device_(&device), shape_(shape), rows_(rows) {
    std::vector<int32_t> offsets(shape.experts + 1);
    std::vector<int32_t> scale_offsets(shape.experts + 1);
    for (int64_t next = 1; next <= shape.experts; ++next) {
      offsets[next] = static_cast<int32_t>(next * rows / shape.experts);
      scale_offsets[next] =
          scale_offsets[next - 1] + round_up(offsets[next] - offsets[next - 1], kScaleTileRows);
    }
    codes_ = device.allocate(rows * shape.row_bytes(), "the benchmark's codes");
    scales_ = device.allocate(shape.scale_rows(rows) * shape.scale_columns(), "the benchmark's scales");
    global_scales_ = upload(device, std::vector<float>(shape.experts, kGlobalScale));
    offsets_ = upload(device, offsets);
    scale_offsets_ = upload(device, scale_offsets);
  }

  [[nodiscard]] BlockScaledView view() const {
    return {reinterpret_cast<uint8_t*>(codes_.get()),
            reinterpret_cast<uint8_t*>(scales_.get()),
            shape_.scale_rows(rows_),
            reinterpret_cast<const float*>(global_scales_.get()),
            reinterpret_cast<const int32_t*>(offsets_.get()),
            reinterpret_cast<const int32_t*>(scale_offsets_.get())};
  }

  [[nodiscard]] std::vector<float> sampled_values() const {
    const DeviceMatrix values(*device_, kDType, rows_, shape_.columns);
    const ReadyOperation<DequantizeOp> dequantize(*device_, {shape_, kDType}, {rows_});
    dequantize.run({view(), values.view()});
    return values.download(sample_rows(rows_));
  }

 private:
  Device* device_;
  BlockScaledShape shape_;
  int64_t rows_;
  Buffer codes_;
  Buffer scales_;
  Buffer global_scales_;
  Buffer offsets_;
  Buffer scale_offsets_;
};

class QuantizeCall final : public FusionCall {
 public:
  QuantizeCall(Device& device, const BlockScaledShape& shape, const PlanOptions& options, bool fused)
      : fused_op_{shape, kDType, true},
        activate_(device, {shape.columns, kDType}, options),
        quantize_(device, {shape, kDType, fused}, options),
        input_(device, kDType, options.max_tokens, 2 * shape.columns),
        activated_(device, kDType, fused ? 0 : options.max_tokens, shape.columns),
        output_(device, shape, options.max_tokens) {
    input_.randomize(1);
  }

  [[nodiscard]] std::string kernels() const override {
    return fused() ? concat(quantize_.kernel()) : concat(activate_.kernel(), " + ", quantize_.kernel());
  }

  [[nodiscard]] int64_t bytes() const override { return fused_op_.bytes(input_.view().rows); }

  void run() const override {
    if (!fused()) activate_.run({input_.view(), activated_.view()});
    quantize_.run({fused() ? input_.view() : activated_.view(), output_.view()});
  }

  // Against a reference that quantises too, so it is 0 unless a near-tie falls the other way.
  [[nodiscard]] double relative_error() const override {
    const std::vector<int64_t> rows = sample_rows(input_.view().rows);
    const std::unique_ptr<Device> reference = open_device("reference");
    DeviceMatrix input(*reference, kDType, std::ssize(rows), fused_op_.input_columns());
    input.upload(input_.download(rows));
    const QuantizedRows expected(*reference, fused_op_.shape, std::ssize(rows));
    ReadyOperation<QuantizeOp>(*reference, fused_op_, {}).run({input.view(), expected.view()});
    return nybble::relative_error(output_.sampled_values(), expected.sampled_values());
  }

 private:
  [[nodiscard]] bool fused() const { return quantize_.op().silu_and_mul; }

  QuantizeOp fused_op_;
  ReadyOperation<SiluAndMulOp> activate_;
  ReadyOperation<QuantizeOp> quantize_;
  DeviceMatrix input_;
  DeviceMatrix activated_;
  QuantizedRows output_;
};

}  // namespace

FusionResult benchmark_quantize(const FusionOptions& options, int64_t experts,
                                const TimingProgress& progress) {
  require(experts >= 1 && experts <= kMostExperts, "experts must be from 1 to ", kMostExperts, ", not ",
          experts);
  const BlockScaledShape shape{.format = BlockFormat::kNvfp4, .columns = options.width, .experts = experts};
  require(options.width % block_size(shape.format) == 0, "the width must be a multiple of ",
          block_size(shape.format), ", not ", options.width);
  const auto make_call = [&](Device& device, const PlanOptions& plan, bool fused) {
    return std::make_unique<QuantizeCall>(device, shape, plan, fused);
  };
  return time_fusion(options, {"width", "rows", {QuantizeOp::kName, SiluAndMulOp::kName}}, make_call,
                     progress);
}

}  // namespace nybble::bench
