// The activation quantisers. Plain C++, shared by planner and launchers.
#pragma once

#include "nybble/ops/quantize.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

void launch_silu_and_mul(const SiluAndMulOp& op, const SiluAndMulOp::Arguments& arguments,
                         const LaunchContext& context);
void launch_quantize(const QuantizeOp& op, const QuantizeOp::Arguments& arguments,
                     const LaunchContext& context);
// The same, for arguments that have no global scales in device memory.
void launch_quantize_under(float global_scale, const QuantizeOp& op, const QuantizeOp::Arguments& arguments,
                           const LaunchContext& context);
void launch_dequantize(const DequantizeOp& op, const DequantizeOp::Arguments& arguments,
                       const LaunchContext& context);

}  // namespace nybble::cuda
