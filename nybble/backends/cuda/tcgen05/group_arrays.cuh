// The arguments of CUTLASS's grouped GEMM, in its own types. A is the input, B the weight and D the sums.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "nybble/backends/cuda/tcgen05/launchers.h"

namespace nybble::cuda::tcgen05 {

using GroupShape = cute::Shape<int, int, int>;                // M, N, K
using RowStride = cute::Stride<int64_t, cute::_1, cute::_0>;  // in elements

template <WeightFormat kFormat>
using ScaleConfig = cutlass::detail::Sm1xxBlockScaledConfig<block_size(kFormat)>;

// Each array has an entry for each group, in device memory.
template <WeightFormat kFormat>
struct GroupArrays {
  using ScaleLayout = typename ScaleConfig<kFormat>::LayoutSF;

  GroupShape* shapes;
  const uint8_t** inputs;
  const uint8_t** input_scales;
  const uint8_t** weights;
  const uint8_t** weight_scales;
  float** sums;
  RowStride* input_strides;
  RowStride* weight_strides;
  RowStride* sum_strides;
  ScaleLayout* input_layouts;
  ScaleLayout* weight_layouts;

  NYBBLE_HOST_DEVICE explicit GroupArrays(const Tcgen05Product& product) {
    place(product, shapes, inputs, input_scales, weights, weight_scales, sums, input_strides, weight_strides,
          sum_strides, input_layouts, weight_layouts);
  }

 private:
  template <class... Entries>
  NYBBLE_HOST_DEVICE static void place(const Tcgen05Product& product, Entries*&... arrays) {
    static_assert(sizeof...(Entries) == kGroupArrays && ((sizeof(Entries) <= kGroupEntryBytes) && ...));
    int64_t index = 0;
    ((arrays =
          reinterpret_cast<Entries*>(product.group_arrays + index++ * kGroupEntryBytes * product.groups)),
     ...);
  }
};

// Which rows meet.
struct Group {
  int expert = 0;
  int first_weight_row = 0;
  int weight_rows = 0;
  int64_t first_row = 0;  // of the input
  int64_t first_scale_row = 0;
  int64_t first_sum_row = 0;
  int rows = 0;
};

template <WeightFormat kFormat>
NYBBLE_HOST_DEVICE void describe_group(const Tcgen05Product& product, const RowsGeometry& weight, int index,
                                       const Group& group) {
  const GroupArrays<kFormat> arrays(product);
  const auto* packed = reinterpret_cast<const uint8_t*>(product.weight.data);
  const GroupShape shape{group.rows, group.weight_rows, weight.columns};
  arrays.shapes[index] = shape;
  arrays.inputs[index] = product.input.codes + group.first_row * product.input_shape.row_bytes();
  arrays.input_scales[index] = product.input.scales + group.first_scale_row * weight.scale_columns;
  arrays.weights[index] = packed + weight.code_offset(group.expert, group.first_weight_row);
  arrays.weight_scales[index] = packed + weight.scale_offset(group.expert, group.first_weight_row, 0);
  arrays.sums[index] = product.sums.row<float>(group.first_sum_row) + group.first_weight_row;
  arrays.input_strides[index] = arrays.weight_strides[index] = RowStride{weight.columns, {}, {}};
  arrays.sum_strides[index] = RowStride{product.sums.row_stride, {}, {}};
  arrays.input_layouts[index] = ScaleConfig<kFormat>::tile_atom_to_shape_SFA(shape);
  arrays.weight_layouts[index] = ScaleConfig<kFormat>::tile_atom_to_shape_SFB(shape);
}

// One sum, found only through the arrays and CUTLASS's layouts. Products are exact.
template <WeightFormat kFormat>
NYBBLE_HOST_DEVICE void write_twin_sum(const GroupArrays<kFormat>& arrays, int group, int row,
                                       int weight_row) {
  constexpr bool kNvfp4 = kFormat == WeightFormat::kNvfp4;
  const auto nibble = [](const uint8_t* codes, int64_t index) {
    return E2M1::decode(codes[index / 2] >> index % 2 * 4 & 15);
  };
  const auto scale = [](uint8_t byte) -> double {
    return kNvfp4 ? E4M3::decode(byte & 0x7F) : UE8M0::decode(byte);
  };
  const int64_t first_input = row * cute::get<0>(arrays.input_strides[group]);
  const int64_t first_weight = weight_row * cute::get<0>(arrays.weight_strides[group]);
  const uint8_t* input = arrays.inputs[group];
  double sum = 0;
  for (int first = 0; first < cute::get<2>(arrays.shapes[group]); first += block_size(kFormat)) {
    double dot = 0;
    for (int column = first; column < first + block_size(kFormat); ++column) {
      dot += (kNvfp4 ? nibble(input, first_input + column) : E4M3::decode(input[first_input + column])) *
             nibble(arrays.weights[group], first_weight + column);
    }
    sum += dot * scale(arrays.input_scales[group][arrays.input_layouts[group](row, first, 0)]) *
           scale(arrays.weight_scales[group][arrays.weight_layouts[group](weight_row, first, 0)]);
  }
  arrays.sums[group][row * cute::get<0>(arrays.sum_strides[group]) + weight_row] = static_cast<float>(sum);
}

}  // namespace nybble::cuda::tcgen05
