// NCCL is loaded only when there are several GPUs, so the little that is used of its interface is restated
// here.
#pragma once

#include <array>
#include <string>
#include <string_view>

namespace nybble {

struct Nccl {
  using Handle = void*;
  using Status = int;
  struct Id {
    std::array<char, 128> bytes;
  };
  static constexpr Status kSuccess = 0;
  static constexpr Status kInProgress = 7;
  static constexpr int kInt8 = 0;
  static constexpr int kFloat32 = 7;
  static constexpr int kBFloat16 = 9;
  static constexpr int kSum = 0;

  // `library` is a path or a name for dlopen. It stays loaded.
  explicit Nccl(const std::string& library);

  [[nodiscard]] std::string describe(Status status, std::string_view action) const;
  void check(Status status, std::string_view action) const;

  Status (*get_unique_id)(Id*) = nullptr;
  Status (*init_rank)(Handle*, int ranks, Id, int rank) = nullptr;
  Status (*abort)(Handle) = nullptr;
  Status (*get_async_error)(Handle, Status*) = nullptr;
  Status (*all_reduce)(const void*, void*, size_t count, int type, int operation, Handle,
                       void* stream) = nullptr;
  Status (*broadcast)(const void*, void*, size_t count, int type, int root, Handle, void* stream) = nullptr;
  const char* (*get_error_string)(Status) = nullptr;
  const char* (*get_last_error)(Handle) = nullptr;
};

}  // namespace nybble
