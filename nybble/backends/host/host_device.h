#pragma once

#include <atomic>

#include "nybble/backends/device.h"

namespace nybble::host {

// What the reference and CPU devices share: ordinary memory, and work that runs as it is queued.
class HostDevice : public Device {
 public:
  // Fills in the description's thread count and memory.
  explicit HostDevice(DeviceDescription description);

  [[nodiscard]] const DeviceDescription& description() const final { return description_; }
  [[nodiscard]] void* stream() const final { return nullptr; }
  [[nodiscard]] int64_t free_memory() const final;

  Buffer allocate(int64_t bytes, std::string_view purpose) final;
  void upload(void* target, const void* source, int64_t bytes) final;
  void download(void* target, const void* source, int64_t bytes) final { upload(target, source, bytes); }
  void synchronize() final {}

  Buffer allocate_staging(int64_t bytes) final { return allocate(bytes, "staging"); }
  void queue_copy(const RowCopy& copy) final;
  Fence queue_fence() final {
    return [] {};
  }

  void pack(const WeightMatrix& source, const PackedWeight& target, int64_t expert, int64_t first_row) final;

  Graph capture(std::function<void()> work) final { return work; }
  std::optional<int64_t> count_launches(const std::function<void()>& /*work*/) final { return {}; }
  double time_microseconds(const std::function<void()>& work) final;
  MeasuredLimits measure_limits() final;

 private:
  // Writes one row of a matrix that is not generated. Threads call it at once, for different rows.
  virtual void pack_row(const WeightMatrix& source, int64_t source_row, const PackedWeight& target,
                        int64_t expert, int64_t row) const = 0;
  // Reads `bytes`, a multiple of 4096, as fast as one thread can, and returns something that depends on all.
  virtual uint64_t read_memory(const std::byte* memory, int64_t bytes) const = 0;
  // Runs the back end's main arithmetic for about a millisecond, and returns how many operations that was.
  [[nodiscard]] virtual double run_arithmetic() const = 0;

  double best_seconds(int64_t attempts, const std::function<void()>& work);

  DeviceDescription description_;
  std::atomic<int64_t> allocated_bytes_ = 0;
  int64_t available_when_empty_ = 0;
};

}  // namespace nybble::host
