// Runs the codecs in a kernel, and compares them with the host's results and with CUDA's own conversions.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <gtest/gtest.h>
#if __has_include(<cuda_fp4.h>)  // from CUDA 12.8, as is UE8M0
#include <cuda_fp4.h>
#define NYBBLE_HAS_CUDA_FP4
#endif

#include <array>

#include "nybble/core/random.h"
#include "nybble/formats/e2m1_word.h"
#include "nybble/formats/fp4_block.h"
#include "tests/formats/oracle.h"

namespace nybble::test {
namespace {

// Each job maps an input to a few words, which must be the same wherever it runs.
using Words = std::array<uint32_t, 6>;

NYBBLE_HOST_DEVICE uint32_t bits_of(float value) {
  return detail::is_nan(value) ? detail::kFloatNan : bit_cast<uint32_t>(value);
}

// Which NaN a conversion gives is its own affair.
NYBBLE_HOST_DEVICE uint32_t unless_nan(uint32_t code, float value) {
  return detail::is_nan(value) ? 0 : code;
}

// The value in each place of a word in turn, among others that all differ.
struct WordOfValues {
  float values[8] = {0.5F, -1, 1.5F, -2, 3, -4, 6, -0.0F};

  NYBBLE_HOST_DEVICE explicit WordOfValues(float value) {
    values[mix_bits(bit_cast<uint32_t>(value)) % 8] = detail::is_nan(value) ? std::fabs(value) : value;
  }
};

struct Encode {
  NYBBLE_HOST_DEVICE Words operator()(uint32_t bits) const {
    const auto value = bit_cast<float>(bits);
    return {E2M1::encode(value),
            unless_nan(E4M3::encode(value), value),
            unless_nan(E5M2::encode(value), value),
            unless_nan(BFloat16::encode(value), value),
            UE8M0::encode_ceiling(value),
            encode_e2m1_word(WordOfValues(value).values)};
  }
};

struct Decode {
  NYBBLE_HOST_DEVICE Words operator()(uint32_t code) const {
    return {bits_of(E2M1::decode(code & 15)),   bits_of(E4M3::decode(code & 255)),
            bits_of(E5M2::decode(code & 255)),  bits_of(BFloat16::decode(code)),
            bits_of(UE8M0::decode(code & 255)), bits_of(Float16::decode(code))};
  }
};

struct EncodeWithCuda {
  NYBBLE_HOST_DEVICE Words operator()(uint32_t bits) const {
    const auto value = bit_cast<float>(bits);
    Words words = Encode{}(bits);
    words[1] = unless_nan(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3), value);
    words[2] = unless_nan(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2), value);
    words[3] = unless_nan(__nv_bfloat16_raw(__float2bfloat16_rn(value)).x, value);
#ifdef NYBBLE_HAS_CUDA_FP4
    words[0] = __nv_cvt_float_to_fp4(value, __NV_E2M1, cudaRoundNearest);
    words[4] = __nv_cvt_float_to_e8m0(value, __NV_SATFINITE, cudaRoundPosInf);
    words[5] = 0;
    for (const float each : WordOfValues(value).values) {
      words[5] = words[5] >> 4 | uint32_t{__nv_cvt_float_to_fp4(each, __NV_E2M1, cudaRoundNearest)} << 28;
    }
#endif
    return words;
  }
};

struct DecodeWithCuda {
  NYBBLE_HOST_DEVICE Words operator()(uint32_t code) const {
    Words words = Decode{}(code);
    words[1] = bits_of(__half2float(__nv_cvt_fp8_to_halfraw(code & 255, __NV_E4M3)));
    words[2] = bits_of(__half2float(__nv_cvt_fp8_to_halfraw(code & 255, __NV_E5M2)));
    words[3] = bits_of(__bfloat162float(__nv_bfloat16_raw{static_cast<uint16_t>(code)}));
    words[5] = bits_of(__half2float(__half_raw{static_cast<uint16_t>(code)}));
#ifdef NYBBLE_HAS_CUDA_FP4
    words[0] = bits_of(__half2float(__nv_cvt_fp4_to_halfraw(code & 15, __NV_E2M1)));
    words[4] = bits_of(__bfloat162float(__nv_cvt_e8m0_to_bf16raw(code & 255)));
#endif
    return words;
  }
};

// Quantises and dequantises a random block whose size is anywhere in float32's range.
struct RoundTripBlocks {
  NYBBLE_HOST_DEVICE static uint32_t digest(const float* values, int count) {
    uint64_t hash = 0;
    for (int index = 0; index < count; ++index) hash = mix_bits(hash + bits_of(values[index]));
    return static_cast<uint32_t>(hash);
  }

  NYBBLE_HOST_DEVICE Words operator()(uint32_t seed) const {
    const float size = UE8M0::decode(seed % 255);
    float values[Mxfp4Block::kSize];
    for (int index = 0; index < Mxfp4Block::kSize; ++index)
      values[index] = (random_unit(seed, index) - 0.5F) * size;
    uint8_t codes[Mxfp4Block::kSize / 2];
    float nvfp4[Nvfp4Block::kSize];
    const float global_scale = Nvfp4Block::global_scale(size);
    const uint8_t nvfp4_scale = Nvfp4Block::least_error_scale(values, global_scale);
    Nvfp4Block::quantize(values, nvfp4_scale, global_scale, codes);
    Nvfp4Block::dequantize(codes, nvfp4_scale, global_scale, nvfp4);
    float mxfp4[Mxfp4Block::kSize];
    const uint8_t mxfp4_scale = Mxfp4Block::least_error_scale(values);
    Mxfp4Block::quantize(values, mxfp4_scale, codes);
    Mxfp4Block::dequantize(codes, mxfp4_scale, mxfp4);
    return {bits_of(global_scale), nvfp4_scale, digest(nvfp4, Nvfp4Block::kSize), mxfp4_scale,
            digest(mxfp4, Mxfp4Block::kSize)};
  }
};

std::vector<uint32_t> every_code() {
  std::vector<uint32_t> codes(1 << 16);
  for (uint32_t code = 0; code < codes.size(); ++code) codes[code] = code;
  return codes;
}

// Every bf16 and fp16 value, and every format's ties with the floats beside them.
std::vector<uint32_t> hard_floats() {
  std::vector<uint32_t> floats;
  for (const uint32_t code : every_code())
    floats.insert(floats.end(), {code << 16, bit_cast<uint32_t>(Float16::decode(code))});
  for (const FloatDefinition& definition : {kE2M1, kE4M3, kE5M2, kBf16}) {
    for (const float value : definition.edge_values()) floats.push_back(bit_cast<uint32_t>(value));
  }
  return floats;
}

template <class Job>
__global__ void run_job(const uint32_t* inputs, size_t count, Words* results) {
  const size_t index = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) results[index] = Job{}(inputs[index]);
}

template <class DeviceJob, class HostJob>
void expect_same_on_device(const std::vector<uint32_t>& inputs) {
  const size_t count = inputs.size();
  Words* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, count * (sizeof(Words) + sizeof(uint32_t))), cudaSuccess);
  auto* device_inputs = reinterpret_cast<uint32_t*>(memory + count);
  ASSERT_EQ(cudaMemcpy(device_inputs, inputs.data(), count * sizeof(uint32_t), cudaMemcpyHostToDevice),
            cudaSuccess);
  run_job<DeviceJob><<<ceil_div(count, 128), 128>>>(device_inputs, count, memory);
  ASSERT_EQ(cudaGetLastError(), cudaSuccess);
  std::vector<Words> results(count);
  ASSERT_EQ(cudaMemcpy(results.data(), memory, count * sizeof(Words), cudaMemcpyDeviceToHost), cudaSuccess);
  ASSERT_EQ(cudaFree(memory), cudaSuccess);
  for (size_t index = 0; index < count; ++index)
    ASSERT_EQ(results[index], HostJob{}(inputs[index])) << "input " << inputs[index];
}

TEST(CudaHeaders, AgreeWithTheCodecsOnTheHost) {
  for (const uint32_t bits : hard_floats())
    ASSERT_EQ(EncodeWithCuda{}(bits), Encode{}(bits)) << "input " << bits;
  for (const uint32_t code : every_code())
    ASSERT_EQ(DecodeWithCuda{}(code), Decode{}(code)) << "input " << code;
}

class DeviceCodecs : public testing::Test {
 protected:
  void SetUp() override {
    int devices = 0;
    const cudaError_t status = cudaGetDeviceCount(&devices);
    if (status != cudaSuccess || devices == 0) GTEST_SKIP() << "no GPU: " << cudaGetErrorString(status);
  }
};

TEST_F(DeviceCodecs, EncodeAsOnTheHost) { expect_same_on_device<Encode, Encode>(hard_floats()); }
TEST_F(DeviceCodecs, DecodeAsOnTheHost) { expect_same_on_device<Decode, Decode>(every_code()); }
TEST_F(DeviceCodecs, EncodeAsCudaDoes) { expect_same_on_device<EncodeWithCuda, Encode>(hard_floats()); }
TEST_F(DeviceCodecs, DecodeAsCudaDoes) { expect_same_on_device<DecodeWithCuda, Decode>(every_code()); }
TEST_F(DeviceCodecs, QuantiseBlocksAsOnTheHost) {
  expect_same_on_device<RoundTripBlocks, RoundTripBlocks>(every_code());
}

}  // namespace
}  // namespace nybble::test
