// How a warp of the prefill kernel brings one KV head's page into shared memory as bf16, for the whole block
// to read. A bf16 page is copied straight there. A quantised one is copied as it is stored, and then
// expanded.
#pragma once

#include "nybble/backends/cuda/attention/parameters.cuh"
#include "nybble/backends/cuda/attention/stored_codes.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"

namespace nybble::cuda {

// A round of pages lies in shared memory as wgmma reads it: the keys and then the values, each cut into parts
// of 64 columns. A part has a swizzled row of 128 bytes for each of the round's slots.
template <int kHead, int kRoundPages>
struct Bf16Page {
  static constexpr int kStride = kPageTokens * 128;  // from one page of a round to the next
  static constexpr int kPartBytes = kRoundPages * kStride;
  static constexpr int kValuesOffset = kHead / 64 * kPartBytes;
  static constexpr int kRoundBytes = kRoundPages * shared_page_bytes(kHead, 16);

  // Of a chunk of eight elements, from the start of its page.
  __device__ static int place_of(int slot, int chunk) {
    return chunk / 8 * kPartBytes + ptx::swizzled<128>(slot, chunk % 8);
  }

  // Calls visit(slot, chunk) for this lane's chunks of eight elements. Each unrolled one's addresses take
  // registers.
  template <int kUnrolled, class Visit>
  __device__ static void for_each_chunk(Visit visit) {
    constexpr int kChunks = kHead / 8;
#pragma unroll kUnrolled
    for (int first_slot = 0; first_slot < kPageTokens; first_slot += 32 / kChunks) {
      visit(first_slot + lane_index() / kChunks, lane_index() % kChunks);
    }
  }

  // Starts the copy. Other slots become zeros: they may hold NaN, which no mask would stop.
  template <bool kKeys = true, bool kValues = true>
  __device__ static void copy(std::byte* target, HeadPage source, const KvLayout& layout, KeyRange slots) {
    constexpr bool kIsLoader = !(kKeys && kValues);  // of warpgroups.cu, which has few registers
    constexpr int kUnrolled = is_wide(kHead) ? 4 : kIsLoader ? 2 : kPageTokens;
    for_each_chunk<kUnrolled>([&](int slot, int chunk) {
      const bool valid = slots.contains(slot) && chunk * 16 < layout.row_bytes;
      const int offset = slot * layout.row_bytes + chunk * 16;
      const ptx::SharedAddress row = ptx::shared_address(target) + place_of(slot, chunk);
      if (kKeys) ptx::copy_16_or_zero(row, source.keys + offset, valid);
      if (kValues) ptx::copy_16_or_zero(row + kValuesOffset, source.values + offset, valid);
    });
  }
};

// A page's keys, then its values, each with the bytes that it has in the cache.
template <int kHead, int kRoundPages>
struct QuantizedPage {
  static constexpr int kStride = quantized_page_bytes(kHead);
  static constexpr int kValuesOffset = kStride / 2;

  // Starts the copy. The codes of other slots are left out.
  template <int kUnrolled = 4>
  __device__ static void copy(std::byte* target, HeadPage source, const KvLayout& layout, KeyRange slots) {
    const auto copy_chunk = [&](int offset) {
      ptx::copy_16(ptx::shared_address(target) + offset, source.keys + offset);
      ptx::copy_16(ptx::shared_address(target) + kValuesOffset + offset, source.values + offset);
    };
    const int begin = max(slots.first, 0) * layout.row_bytes;
    const int end = min(slots.end, kPageTokens) * layout.row_bytes;
#pragma unroll kUnrolled
    for (int first = 0; first < kPageTokens * kHead; first += 32 * 16) {
      const int offset = first + lane_index() * 16;
      if (offset + 16 > begin && offset < end) copy_chunk(offset);
    }
    static_assert(kPageTokens == 16, "a page has as many chunks of scales as a row has scales");
    if (lane_index() < layout.row_scales) copy_chunk(layout.scales_offset() + lane_index() * 16);
  }

  // Writes a Bf16Page. Whatever the other slots hold, they become finite, which is all that a mask needs.
  template <int kUnrolled = is_wide(kHead) ? 4 : kPageTokens>
  __device__ static void expand(const std::byte* stored, std::byte* target, const KvLayout& layout,
                                KeyRange slots) {
    if (layout.row_scales == 0) {
      expand_as<Fp8CacheCodes, kUnrolled>(stored, target, layout, slots);
    } else if (layout.format == KvFormat::kMxfp8) {
      expand_as<Mxfp8CacheCodes, kUnrolled>(stored, target, layout, slots);
    } else {
      expand_as<Fp4CacheCodes, kUnrolled>(stored, target, layout, slots);
    }
    __syncwarp();
    spread_nan_marks(stored, target, layout, slots);
  }

 private:
  using Target = Bf16Page<kHead, kRoundPages>;

  template <class Codes, int kUnrolled>
  __device__ static void expand_as(const std::byte* stored, std::byte* target, const KvLayout& layout,
                                   KeyRange slots) {
    using Stored = typename Codes::Eight;
    const Codes codes(layout.format);
    Target::template for_each_chunk<kUnrolled>([&](int slot, int chunk) {
      const std::byte* row = stored + slot * layout.row_bytes;
      const Stored both[2] = {reinterpret_cast<const Stored*>(row)[chunk],
                              reinterpret_cast<const Stored*>(row + kValuesOffset)[chunk]};
#pragma unroll
      for (int tensor = 0; tensor < 2; ++tensor) {
        uint4 pairs = codes.in_order(both[tensor]);
        if constexpr (Codes::kBlock > 0) {
          pairs = scale_pairs(pairs, block_scale(stored + tensor * kValuesOffset, layout, slots, slot,
                                                 chunk * 8 / Codes::kBlock));
        }
        *reinterpret_cast<uint4*>(target + tensor * Target::kValuesOffset + Target::place_of(slot, chunk)) =
            pairs;
      }
    });
  }

  // A lane looks at one key or value. Either's mark makes the key NaN, so it reaches just the rows that see
  // it.
  __device__ static void spread_nan_marks(const std::byte* stored, std::byte* target, const KvLayout& layout,
                                          KeyRange slots) {
    const int slot = lane_index() % kPageTokens;
    const int place = code_bits(layout.format) == 8 ? slot * layout.row_bytes
                                                    : layout.scales_offset() + slot * layout.row_scales;
    const int side = lane_index() / kPageTokens;
    if (slots.contains(slot) && stored[side * kValuesOffset + place] == std::byte{kKvNanMark}) {
      reinterpret_cast<uint16_t*>(target + Target::place_of(slot, 0))[side] = BFloat16::encode(NAN);
    }
  }

  // As a pair of bf16 values. It is zero outside `slots` and past the end of the head.
  __device__ static uint32_t block_scale(const std::byte* tensor, const KvLayout& layout, KeyRange slots,
                                         int slot, int block) {
    const auto scale =
        static_cast<uint8_t>(tensor[layout.scales_offset() + slot * layout.row_scales + block]);
    const bool valid = slots.contains(slot) && block < layout.row_scales;
    return expand_scales(layout.format, valid ? scale : 0, valid ? scale : 0);
  }
};

}  // namespace nybble::cuda
