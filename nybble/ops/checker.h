// Arguments are checked once, above the back ends, so kernels may trust them. This header is not installed.
#pragma once

#include <cmath>

#include "nybble/core/device_description.h"
#include "nybble/core/error.h"
#include "nybble/ops/packed_weight.h"
#include "nybble/ops/paged_kv.h"

namespace nybble {

class Checker {
 public:
  Checker(std::string_view operation, const DeviceDescription& device)
      : operation_(operation), device_(device) {}

  template <class... Parts>
  void that(bool condition, const Parts&... complaint) const {
    require(condition, operation_, ": ", complaint...);
  }

  void matrix(std::string_view name, const MatrixView& view, int64_t rows, int64_t columns,
              DType dtype) const {
    that(view.rows == rows && view.columns == columns && rows >= 0, name, " must be [", rows, ", ", columns,
         "], not [", view.rows, ", ", view.columns, "]");
    that(view.dtype == dtype, name, " must be ", name_of(dtype), ", not ", name_of(view.dtype));
    that(view.row_stride >= columns, "the rows of ", name, " overlap");
    if (rows > 0) pointer(name, view.data);
  }

  // GPU kernels move activations 16 bytes at a time.
  void aligned_matrix(std::string_view name, const MatrixView& view, int64_t rows, int64_t columns,
                      DType dtype) const {
    matrix(name, view, rows, columns, dtype);
    if (device_.backend != Backend::kCuda) return;
    that(reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && view.row_stride * size_of(dtype) % 16 == 0,
         "every row of ", name, " must start on a 16-byte boundary");
  }

  void activations(std::string_view name, const MatrixView& view, int64_t rows, int64_t columns) const {
    aligned_matrix(name, view, rows, columns, device_.activation_dtype());
  }

  // The input of a product, which on a GPU may also be fp16.
  void product_input(const MatrixView& view, int64_t columns) const {
    if (device_.backend != Backend::kCuda) return activations("input", view, view.rows, columns);
    that(view.dtype != DType::kFloat32, "input must be bf16 or fp16, not float32");
    aligned_matrix("input", view, view.rows, columns, view.dtype);
  }

  void same_type(const MatrixView& input, const MatrixView& output) const {
    that(output.dtype == input.dtype, "output must be ", name_of(input.dtype), ", as input is, not ",
         name_of(output.dtype));
  }

  // Whether kernels can expand the weights exactly to the type that they multiply this input in.
  void product_weight(std::string_view name, const PackedWeight& packed, const WeightShape& shape,
                      DType input) const {
    weight(name, packed, shape);
    const bool float16 = input == DType::kFloat16;
    that(!float16 || shape.activations == Activations::kAsGiven,
         "quantised activations are made from bf16 input, not fp16; pass bf16, or build the layer without "
         "them");
    if (shape.activations == Activations::kFp8) {
      that(packed.exponents.span() <= kWidestFp8Span, "the block scales of ", name, " span ",
           packed.exponents.span(), " powers of two, and FP8 activations allow at most ", kWidestFp8Span,
           "; build the layer without FP8 activations");
    } else if (float16) {
      that(is_fp4(shape.format), "fp16 input needs nvfp4 or mxfp4 weights, and ", name, " is ",
           name_of(shape.format), "; pass bf16");
    }
  }

  void weight(std::string_view name, const PackedWeight& packed, const WeightShape& shape) const {
    pointer(name, packed.data);
    that(packed.shape == shape, name, " is not of the planned shape and format");
    that(packed.layout == device_.backend, name, " is packed for the ", name_of(packed.layout),
         " back end, not for ", name_of(device_.backend));
  }

  void paged_batch(const RaggedBatch& batch, const KvCacheView& cache, KvFormat format, int dimension) const {
    pointer("batch.run_starts", batch.run_starts);
    pointer("batch.token_sequences", batch.token_sequences);
    pointer("batch.positions", batch.positions);
    pointer("batch.page_table", batch.page_table);
    aligned_pointer("cache.keys", cache.keys);
    aligned_pointer("cache.values", cache.values);
    that(format != KvFormat::kFloat32 || device_.backend == Backend::kReference,
         "only the reference back end has a float32 KV cache");
    require_whole_blocks(format, dimension);
    for (const float scale : {cache.scales.keys, cache.scales.values}) {
      that(has_tensor_scale(format) ? std::isnormal(scale) && scale > 0 : scale == 1, "the ", name_of(format),
           " KV cache cannot have a scale of ", scale);
    }
  }

  void pointer(std::string_view name, const void* address) const {
    that(address != nullptr, name, " is null");
  }

  void aligned_pointer(std::string_view name, const void* address) const {
    pointer(name, address);
    that(device_.backend != Backend::kCuda || reinterpret_cast<uintptr_t>(address) % 16 == 0, name,
         " must start on a 16-byte boundary");
  }

 private:
  std::string_view operation_;
  const DeviceDescription& device_;
};

}  // namespace nybble
