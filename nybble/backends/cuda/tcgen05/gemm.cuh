// CUTLASS's block-scaled grouped GEMM, for each format of weights.
#pragma once

#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "nybble/backends/cuda/tcgen05/group_arrays.cuh"

namespace nybble::cuda::tcgen05 {

template <WeightFormat kFormat>
struct Operands;

// Alignments count elements.
template <>
struct Operands<WeightFormat::kNvfp4> {
  using Input = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  using Weight = Input;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100;
  static constexpr int kInputAlignment = 32;
  static constexpr int kWeightAlignment = 32;
  static constexpr int kTileColumns = 256;
};

template <>
struct Operands<WeightFormat::kMxfp4> {
  using Input = cutlass::mx_float8_t<cutlass::float_e4m3_t>;
  using Weight = cutlass::mx_float4_t<cutlass::float_e2m1_t>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100;
  static constexpr int kInputAlignment = 16;
  static constexpr int kWeightAlignment = 128;
  static constexpr int kTileColumns = 128;
};

template <WeightFormat kFormat>
class Gemm {
  using Types = Operands<kFormat>;
  using Architecture = cutlass::arch::Sm100;
  using Cores = cutlass::arch::OpClassBlockScaledTensorOp;
  using Rows = cutlass::layout::RowMajor*;
  using Tile = cute::Shape<cute::Int<kTcgen05Tile>, cute::Int<kTcgen05Tile>, cute::Int<Types::kTileColumns>>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Architecture, Cores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
      Rows, 4, float, Rows, 4, cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Architecture, Cores, typename Types::Input, Rows, Types::kInputAlignment, typename Types::Weight,
      cutlass::layout::ColumnMajor*, Types::kWeightAlignment, float, Tile, Cluster, Stages,
      typename Types::Schedule>::CollectiveOp;

 public:
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GroupShape>, Mainloop, Epilogue>;
  static_assert(Kernel::SharedStorageSize <= kTcgen05SharedBytes);

  // Without shapes on the host, so that a graph serves any routing. CUTLASS then checks no alignment, which
  // RowsGeometry's padding keeps. The epilogue's defaults multiply by 1 and add nothing.
  static typename Kernel::Arguments arguments(const Tcgen05Product& product,
                                              const DeviceDescription& device) {
    const GroupArrays<kFormat> arrays(product);
    using Scale = const typename Mainloop::ElementSF*;
    typename Kernel::Arguments all{
        cutlass::gemm::GemmUniversalMode::kGrouped,
        {product.groups, arrays.shapes, nullptr},
        {reinterpret_cast<const typename Mainloop::ArrayElementA**>(arrays.inputs), arrays.input_strides,
         reinterpret_cast<const typename Mainloop::ArrayElementB**>(arrays.weights), arrays.weight_strides,
         reinterpret_cast<Scale*>(arrays.input_scales), arrays.input_layouts,
         reinterpret_cast<Scale*>(arrays.weight_scales), arrays.weight_layouts},
        {{}, nullptr, arrays.sum_strides, arrays.sums, arrays.sum_strides}};
    all.hw_info.sm_count = device.processors;
    return all;
  }
};

}  // namespace nybble::cuda::tcgen05
