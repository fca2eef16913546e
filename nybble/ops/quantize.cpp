#include "nybble/ops/quantize.h"

#include "nybble/ops/checker.h"

namespace nybble {
namespace {

std::string describe_shape(const BlockScaledShape& shape) {
  return concat(name_of(shape.format), ", width ", shape.columns, shape.swizzled ? ", 128x4 scales" : "",
                shape.experts > 0 ? concat(", ", shape.experts, " experts") : "");
}

void check_whole_blocks(const Checker& check, BlockFormat format, int64_t columns) {
  check.that(columns >= 1 && columns % block_size(format) == 0, name_of(format),
             " needs a width that is a positive multiple of ", block_size(format), ", not ", columns);
}

// The offsets are in device memory, so their values are left to the back ends.
void check_quantized(const Checker& check, const BlockScaledShape& shape, const BlockScaledView& view,
                     int64_t rows) {
  check_whole_blocks(check, shape.format, shape.columns);
  check.that(shape.experts >= 0, "experts must not be negative");
  check.that(shape.experts == 0 || shape.swizzled, "experts' scales must be swizzled");
  check.that(!shape.swizzled || view.scale_rows % kScaleTileRows == 0, "scale_rows must be a multiple of ",
             kScaleTileRows, ", not ", view.scale_rows);
  const int64_t least_rows = shape.experts == 0 ? rows : 0;
  check.that(view.scale_rows >= least_rows, "scale_rows must be at least ", least_rows, ", not ",
             view.scale_rows);
  if (rows > 0) check.aligned_pointer("codes", view.codes);
  if (view.scale_rows > 0) check.pointer("scales", view.scales);
  check.that((view.global_scales != nullptr) == (shape.format == BlockFormat::kNvfp4),
             "global_scales must be given for nvfp4, and for no other format");
  if (shape.experts == 0) return;
  check.pointer("expert_offsets", view.expert_offsets);
  check.pointer("blockscale_offsets", view.blockscale_offsets);
}

}  // namespace

std::string SiluAndMulOp::describe() const {
  return concat(name_of(dtype), ", width ", columns,
                std::isfinite(limit) ? concat(", clamped at ", limit) : "");
}

std::string QuantizeOp::describe() const {
  return concat(name_of(dtype), silu_and_mul ? " -> SiLU · up" : "", " -> ", describe_shape(shape));
}

std::string DequantizeOp::describe() const { return concat(describe_shape(shape), " -> ", name_of(dtype)); }

void SiluAndMulOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const Checker check(kName, device);
  check.that(columns >= 1, "columns must be at least 1, not ", columns);
  check.that(limit > 0, "limit must be positive, not ", limit);
  check.aligned_matrix("input", arguments.input, arguments.tokens(), 2 * columns, dtype);
  check.aligned_matrix("output", arguments.output, arguments.tokens(), columns, dtype);
}

void QuantizeOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const Checker check(kName, device);
  check.that(zero_columns >= 0, "zero_columns must not be negative");
  check_whole_blocks(check, shape.format, width());
  check.aligned_matrix("input", arguments.input, arguments.tokens(), input_columns(), dtype);
  check_quantized(check, shape, arguments.output, arguments.tokens());
}

void DequantizeOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const Checker check(kName, device);
  check_quantized(check, shape, arguments.input, arguments.tokens());
  check.aligned_matrix("output", arguments.output, arguments.tokens(), shape.columns, dtype);
}

}  // namespace nybble
