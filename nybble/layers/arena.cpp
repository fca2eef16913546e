#include "nybble/layers/arena.h"

#include "nybble/core/error.h"

namespace nybble {

Arena::Arena(Device& device, int64_t bytes, std::string_view purpose)
    : device_(&device), buffer_(device.allocate(bytes, purpose)), capacity_(bytes) {}

Arena::Arena(Device& device, std::byte* memory, int64_t bytes)
    : device_(&device), buffer_(memory, [](std::byte*) {}), capacity_(bytes) {
  require(memory != nullptr && reinterpret_cast<uintptr_t>(memory) % 256 == 0,
          "an arena's memory must start on a 256-byte boundary");
}

std::byte* Arena::take(int64_t bytes) {
  require(used_ + footprint(bytes) <= capacity_, "an arena of ", capacity_, " bytes has no room for ", bytes,
          " more after ", used_);
  std::byte* piece = buffer_.get() + used_;
  used_ += footprint(bytes);
  return piece;
}

}  // namespace nybble
