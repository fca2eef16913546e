// Hopper's warpgroup products. Only code built for sm_90a may call these.
#pragma once

#include "nybble/backends/cuda/ptx/async_copy.cuh"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda::ptx {

// Describes a B operand in shared memory: a row of 128 bytes for each token, swizzled as swizzled<128>()
// does, starting on a 1024-byte boundary. Add 2 to move on by a step of 32 bytes.
__device__ inline uint64_t input_descriptor(SharedAddress rows) {
  constexpr uint64_t kSwizzle128 = 1ULL << 62;
  constexpr uint64_t kEightRowStride = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRowStride | (rows & 0x3FFFF) >> 4;
}

__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of `sums` across the waits above, of which it knows nothing.
template <int kGroups = 16>
__device__ inline void pin(float (&sums)[16][4]) {
#pragma unroll
  for (int index = 0; index < 4 * kGroups; ++index)
    asm volatile("" : "+f"(sums[index / 4][index % 4])::"memory");
}

// Opaque zeros. Plain ones are shared between branches and then copied, which serialises the products.
template <int kGroups>
__device__ inline void clear(float (&sums)[kGroups][4]) {
#pragma unroll
  for (int index = 0; index < 4 * kGroups; ++index)
    asm volatile("mov.b32 %0, 0;" : "=f"(sums[index / 4][index % 4]));
}

// Makes the compiler finish an A operand here, before the fence, instead of between two products.
__device__ inline uint4 pinned(uint4 operand) {
  asm volatile("" : "+r"(operand.x), "+r"(operand.y), "+r"(operand.z), "+r"(operand.w)::"memory");
  return operand;
}

// A load from shared memory that keeps its place among the fences and waits above.
__device__ inline float4 load_in_order(SharedAddress address) {
  float4 values;
  asm volatile("ld.volatile.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "r"(address)
               : "memory");
  return values;
}

// A warpgroup gives up registers, or takes those that others gave up.
template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Stores four 8×8 matrices, transposed. Lane 8·m + r gives the address of stored row r of matrix m.
__device__ inline void store_matrices_transposed(SharedAddress row, const uint4& pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(pairs.x),
               "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
               : "memory");
}

// 64 rows by kTokens tokens, into the first kTokens / 8 groups of `sums`. Each of the four warps gives 16
// rows of A, and gets their sums, in the layouts of mma(). With an Element of E4m3 or E5m2, that is A's type,
// B is E4M3, and four neighbouring elements take the place of each pair. With kClears, the product replaces
// the sums.
template <int kTokens>
struct Wgmma;

// PTX wants every register spelled out. Each width's lists are those of the width before, and one more group.
// clang-format off
#define NYBBLE_GROUP(g) "+f"(sums[g][0]), "+f"(sums[g][1]), "+f"(sums[g][2]), "+f"(sums[g][3])
#define NYBBLE_PRODUCT(tokens, types, inputs, flags)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens types                              \
               " {" NYBBLE_NAMES_##tokens "}, " inputs ", " flags ";"                         \
               : NYBBLE_SUMS_##tokens : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
#define NYBBLE_WGMMA(tokens, inputs)                                                          \
  template <>                                                                                 \
  struct Wgmma<tokens> {                                                                      \
    template <class Element, bool kClears = false>                                            \
    __device__ static void add(float (&sums)[16][4], const uint4& a, uint64_t b) {            \
      static_assert(!kClears || std::is_same_v<Element, E4m3>);                               \
      if constexpr (kClears) {                                                                \
        NYBBLE_PRODUCT(tokens, "k32.f32.e4m3.e4m3", inputs, "0, 1, 1");                       \
      } else if constexpr (std::is_same_v<Element, E5m2>) {                                   \
        NYBBLE_PRODUCT(tokens, "k32.f32.e5m2.e4m3", inputs, "1, 1, 1");                       \
      } else if constexpr (std::is_same_v<Element, E4m3>) {                                   \
        NYBBLE_PRODUCT(tokens, "k32.f32.e4m3.e4m3", inputs, "1, 1, 1");                       \
      } else if constexpr (std::is_same_v<Element, Fp16>) {                                   \
        NYBBLE_PRODUCT(tokens, "k16.f32.f16.f16", inputs, "1, 1, 1, 0");                      \
      } else {                                                                                \
        NYBBLE_PRODUCT(tokens, "k16.f32.bf16.bf16", inputs, "1, 1, 1, 0");                    \
      }                                                                                       \
    }                                                                                         \
  };
#define NYBBLE_NAMES_8 "%0,%1,%2,%3"
#define NYBBLE_NAMES_16 NYBBLE_NAMES_8 ",%4,%5,%6,%7"
#define NYBBLE_NAMES_24 NYBBLE_NAMES_16 ",%8,%9,%10,%11"
#define NYBBLE_NAMES_32 NYBBLE_NAMES_24 ",%12,%13,%14,%15"
#define NYBBLE_NAMES_40 NYBBLE_NAMES_32 ",%16,%17,%18,%19"
#define NYBBLE_NAMES_48 NYBBLE_NAMES_40 ",%20,%21,%22,%23"
#define NYBBLE_NAMES_56 NYBBLE_NAMES_48 ",%24,%25,%26,%27"
#define NYBBLE_NAMES_64 NYBBLE_NAMES_56 ",%28,%29,%30,%31"
#define NYBBLE_NAMES_72 NYBBLE_NAMES_64 ",%32,%33,%34,%35"
#define NYBBLE_NAMES_80 NYBBLE_NAMES_72 ",%36,%37,%38,%39"
#define NYBBLE_NAMES_88 NYBBLE_NAMES_80 ",%40,%41,%42,%43"
#define NYBBLE_NAMES_96 NYBBLE_NAMES_88 ",%44,%45,%46,%47"
#define NYBBLE_NAMES_104 NYBBLE_NAMES_96 ",%48,%49,%50,%51"
#define NYBBLE_NAMES_112 NYBBLE_NAMES_104 ",%52,%53,%54,%55"
#define NYBBLE_NAMES_120 NYBBLE_NAMES_112 ",%56,%57,%58,%59"
#define NYBBLE_NAMES_128 NYBBLE_NAMES_120 ",%60,%61,%62,%63"
#define NYBBLE_SUMS_8 NYBBLE_GROUP(0)
#define NYBBLE_SUMS_16 NYBBLE_SUMS_8, NYBBLE_GROUP(1)
#define NYBBLE_SUMS_24 NYBBLE_SUMS_16, NYBBLE_GROUP(2)
#define NYBBLE_SUMS_32 NYBBLE_SUMS_24, NYBBLE_GROUP(3)
#define NYBBLE_SUMS_40 NYBBLE_SUMS_32, NYBBLE_GROUP(4)
#define NYBBLE_SUMS_48 NYBBLE_SUMS_40, NYBBLE_GROUP(5)
#define NYBBLE_SUMS_56 NYBBLE_SUMS_48, NYBBLE_GROUP(6)
#define NYBBLE_SUMS_64 NYBBLE_SUMS_56, NYBBLE_GROUP(7)
#define NYBBLE_SUMS_72 NYBBLE_SUMS_64, NYBBLE_GROUP(8)
#define NYBBLE_SUMS_80 NYBBLE_SUMS_72, NYBBLE_GROUP(9)
#define NYBBLE_SUMS_88 NYBBLE_SUMS_80, NYBBLE_GROUP(10)
#define NYBBLE_SUMS_96 NYBBLE_SUMS_88, NYBBLE_GROUP(11)
#define NYBBLE_SUMS_104 NYBBLE_SUMS_96, NYBBLE_GROUP(12)
#define NYBBLE_SUMS_112 NYBBLE_SUMS_104, NYBBLE_GROUP(13)
#define NYBBLE_SUMS_120 NYBBLE_SUMS_112, NYBBLE_GROUP(14)
#define NYBBLE_SUMS_128 NYBBLE_SUMS_120, NYBBLE_GROUP(15)
NYBBLE_WGMMA(8, "{%4,%5,%6,%7}, %8")
NYBBLE_WGMMA(16, "{%8,%9,%10,%11}, %12")
NYBBLE_WGMMA(24, "{%12,%13,%14,%15}, %16")
NYBBLE_WGMMA(32, "{%16,%17,%18,%19}, %20")
NYBBLE_WGMMA(40, "{%20,%21,%22,%23}, %24")
NYBBLE_WGMMA(48, "{%24,%25,%26,%27}, %28")
NYBBLE_WGMMA(56, "{%28,%29,%30,%31}, %32")
NYBBLE_WGMMA(64, "{%32,%33,%34,%35}, %36")
NYBBLE_WGMMA(72, "{%36,%37,%38,%39}, %40")
NYBBLE_WGMMA(80, "{%40,%41,%42,%43}, %44")
NYBBLE_WGMMA(88, "{%44,%45,%46,%47}, %48")
NYBBLE_WGMMA(96, "{%48,%49,%50,%51}, %52")
NYBBLE_WGMMA(104, "{%52,%53,%54,%55}, %56")
NYBBLE_WGMMA(112, "{%56,%57,%58,%59}, %60")
NYBBLE_WGMMA(120, "{%60,%61,%62,%63}, %64")
NYBBLE_WGMMA(128, "{%64,%65,%66,%67}, %68")
// clang-format on

}  // namespace nybble::cuda::ptx
