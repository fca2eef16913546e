#pragma once

#include <span>
#include <string_view>

#include "nybble/backends/device.h"
#include "nybble/core/portable.h"

namespace nybble {

// One zeroed allocation, handed out in pieces. Too little memory shows before any slow work starts, and the
// driver's 2 MiB granularity is paid once instead of for every tensor.
class Arena {
 public:
  Arena(Device& device, int64_t bytes, std::string_view purpose);
  // Over the caller's device memory, which is aligned to 256 bytes and already zeroed: the device's queue
  // does not wait for the caller's. The memory must outlive the layers that are loaded into it.
  Arena(Device& device, std::byte* memory, int64_t bytes);

  // What a piece of `bytes` uses up. Sum these to size an arena.
  static constexpr int64_t footprint(int64_t bytes) { return round_up(bytes, 256); }

  std::byte* take(int64_t bytes);

  // What store() uses up.
  template <class Element>
  static constexpr int64_t stored_footprint(std::span<const Element> values) {
    return footprint(static_cast<int64_t>(values.size_bytes()));
  }

  // A copy of `values` on the device, or null if there are none.
  template <class Element>
  Element* store(std::span<const Element> values) {
    if (values.empty()) return nullptr;
    const auto bytes = static_cast<int64_t>(values.size_bytes());
    std::byte* copy = take(bytes);
    device_->upload(copy, values.data(), bytes);
    return reinterpret_cast<Element*>(copy);
  }

  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] int64_t capacity() const { return capacity_; }

 private:
  Device* device_;
  Buffer buffer_;
  int64_t capacity_;
  int64_t used_ = 0;
};

}  // namespace nybble
