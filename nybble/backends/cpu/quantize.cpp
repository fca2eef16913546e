#include "nybble/backends/cpu/chunks.h"
#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/host/expert_rows.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kMostChunkBlocks = kChunkColumns / block_size(BlockFormat::kNvfp4);

template <class Visit>
void for_each_row(int64_t rows, int64_t columns, const Visit& visit) {
  parallel_for(rows, items_per_task(columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) visit(row);
  });
}

// The fused and the stand-alone kernels share this, so their results have the same bits.
void load_activated(const MatrixView& input, int64_t row, int64_t first, int64_t count, float* values,
                    float limit = GatedActivation{}.limit) {
  Chunk up;
  load_chunk(input, row, first, count, values);
  load_chunk(input, row, input.columns / 2 + first, count, up.data());
  for (int64_t index = 0; std::isfinite(limit) && index < count; ++index) {
    values[index] = std::min(values[index], limit);  // both keep NaN
    up[index] = std::clamp(up[index], -limit, limit);
  }
  silu_and_multiply(values, up.data(), count);
}

void launch_silu_and_mul(const SiluAndMulOp& op, const SiluAndMulOp::Arguments& arguments,
                         const LaunchContext&) {
  for_each_row(arguments.tokens(), op.columns, [&](int64_t row) {
    for_each_chunk(op.columns, [&](int64_t first, int64_t count) {
      Chunk values;
      load_activated(arguments.input, row, first, count, values.data(), op.limit);
      store_chunk(arguments.output, row, first, count, values.data());
    });
  });
}

void quantize_row(const QuantizeOp& op, const QuantizeOp::Arguments& arguments, int64_t row,
                  host::RowScales place) {
  const BlockScaledShape& shape = op.shape;
  const int size = block_size(shape.format);
  const auto encode = shape.format == BlockFormat::kMxfp8 ? encode_e4m3 : encode_e2m1;
  uint8_t* codes = arguments.output.codes + row * shape.row_bytes();
  for_each_chunk(op.width(), [&](int64_t first, int64_t count) {
    Chunk values;
    if (op.silu_and_mul) {
      load_activated(arguments.input, row, first, count, values.data());
      round_chunk(op.dtype, count, values.data());
    } else {
      load_chunk(arguments.input, row, first, count, values.data());
    }
    const int64_t first_block = first / size;
    const int64_t blocks = count / size;
    std::array<float, kMostChunkBlocks> magnitudes;
    std::array<float, kMostChunkBlocks> multipliers;
    find_largest_magnitudes(values.data(), size, blocks, magnitudes.data());
    for (int64_t block = 0; block < blocks; ++block) {
      const BlockScale scale = choose_scale(shape.format, magnitudes[block], place.global_scale);
      arguments.output.scales[shape.scale_offset(place.scale_row, first_block + block)] = scale.code;
      multipliers[block] = scale.multiplier;
    }
    encode(values.data(), multipliers.data(), size, blocks, codes + code_bytes(shape.format, first));
  });
}

void launch_quantize(const QuantizeOp& op, const QuantizeOp::Arguments& arguments, const LaunchContext&) {
  const BlockScaledShape& shape = op.shape;
  const BlockScaledView& output = arguments.output;
  const host::ExpertRows rows(shape, output, arguments.tokens());
  std::fill_n(output.scales, output.scale_rows * shape.scale_columns(), 0);
  for_each_row(arguments.tokens(), op.width(), [&](int64_t row) {
    const auto place = rows.find(row);
    if (place) quantize_row(op, arguments, row, *place);
    uint8_t* codes = output.codes + row * shape.row_bytes();
    std::fill(codes + (place ? code_bytes(shape.format, op.width()) : 0), codes + shape.row_bytes(), 0);
  });
}

template <class Code, size_t kCount>
std::array<float, kCount> decode_all() {
  std::array<float, kCount> values{};
  for (size_t code = 0; code < kCount; ++code) values[code] = Code::decode(static_cast<uint8_t>(code));
  return values;
}

void decode_block(BlockFormat format, const uint8_t* codes, float step, float* values) {
  static const auto kE2M1 = decode_all<E2M1, 16>();
  static const auto kE4M3 = decode_all<E4M3, 256>();
  for (int64_t byte = 0; byte < code_bytes(format, block_size(format)); ++byte) {
    if (format == BlockFormat::kMxfp8) {
      values[byte] = kE4M3[codes[byte]] * step;
    } else {
      values[2 * byte] = kE2M1[codes[byte] & 15] * step;
      values[2 * byte + 1] = kE2M1[codes[byte] >> 4] * step;
    }
  }
}

void launch_dequantize(const DequantizeOp& op, const DequantizeOp::Arguments& arguments,
                       const LaunchContext&) {
  const BlockScaledShape& shape = op.shape;
  const BlockScaledView& input = arguments.input;
  const host::ExpertRows rows(shape, input, arguments.tokens());
  const int size = block_size(shape.format);
  for_each_row(arguments.tokens(), shape.columns, [&](int64_t row) {
    const auto place = rows.find(row);
    const uint8_t* codes = input.codes + row * shape.row_bytes();
    for_each_chunk(shape.columns, [&](int64_t first, int64_t count) {
      Chunk values{};
      for (int64_t column = first; place && column < first + count; column += size) {
        const uint8_t scale = input.scales[shape.scale_offset(place->scale_row, column / size)];
        decode_block(shape.format, codes + code_bytes(shape.format, column),
                     block_step(shape.format, scale, place->global_scale), &values[column - first]);
      }
      for (int64_t index = 0; index < count; ++index) values[index] = saturate(values[index], op.dtype);
      store_chunk(arguments.output, row, first, count, values.data());
    });
  });
}

}  // namespace

void add_quantize_kernels(Catalogue& catalogue) {
  add_streaming_kernel<SiluAndMulOp>(catalogue, "avx2_silu_and_mul", launch_silu_and_mul);
  add_streaming_kernel<QuantizeOp>(catalogue, "avx2_quantize", launch_quantize);
  add_streaming_kernel<DequantizeOp>(catalogue, "avx2_dequantize", launch_dequantize);
}

}  // namespace nybble::cpu
