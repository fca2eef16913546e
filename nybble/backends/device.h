#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "nybble/core/device_description.h"
#include "nybble/ops/packed_weight.h"

namespace nybble {

// Device memory, aligned to 256 bytes. It must not outlive its device.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Queues a recorded run of launches again.
using Graph = std::function<void()>;

// Waits until the work that was queued before the fence has finished.
using Fence = std::function<void()>;

// `count` rows of `bytes` each.
struct RowCopy {
  void* target = nullptr;
  const void* source = nullptr;
  int64_t bytes = 0;
  int64_t count = 1;
  int64_t target_stride = 0;
  int64_t source_stride = 0;
};

// The best rates that the device reached when asked.
struct MeasuredLimits {
  double bytes_per_second = 0;       // reading memory
  double flops_per_second = 0;       // products in the back end's main precision
  double copy_bytes_per_second = 0;  // counting both the bytes read and those written
};

// A back end's memory and its one queue of work. Kernels are not here: they are in the catalogue.
// Use a device from one thread at a time.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual const DeviceDescription& description() const = 0;
  [[nodiscard]] virtual void* stream() const = 0;
  [[nodiscard]] virtual int64_t free_memory() const = 0;

  // Zeroed memory. If there is too little, the error names `purpose` and the sizes.
  virtual Buffer allocate(int64_t bytes, std::string_view purpose) = 0;
  // Takes its place in the queue. `source` may be reused on return.
  virtual void upload(void* target, const void* source, int64_t bytes) = 0;
  // Waits for all queued work.
  virtual void download(void* target, const void* source, int64_t bytes) = 0;
  virtual void synchronize() = 0;

  // Host memory that queue_copy() can use without waiting.
  virtual Buffer allocate_staging(int64_t bytes) = 0;
  // Within the device, or between it and staging memory. Leave the staging memory alone until a later fence.
  virtual void queue_copy(const RowCopy& copy) = 0;
  virtual Fence queue_fence() = 0;
  // `launch` calls a kernel, and captures its arguments by value. A host kernel is a plain call, so only this
  // lets a device for tests put it off, as a GPU does.
  virtual void queue_launch(const std::function<void()>& launch) { launch(); }
  // The same, but later work need not wait for it until rejoin(). `launch` is given the stream to use.
  virtual void queue_aside(const std::function<void(void* stream)>& launch) { launch(stream()); }
  virtual void rejoin() {}

  // Writes `source` over rows [first_row, first_row + source.rows) of one expert of zero-initialised
  // `target`. The source has the target's format and columns and checked scales, and either contiguous rows
  // or a recipe. Call synchronize() between packing and the first launch: kernels prefetch weights ahead of
  // the queue.
  virtual void pack(const WeightMatrix& source, const PackedWeight& target, int64_t expert,
                    int64_t first_row) = 0;

  // Records the launches that `work` queues, without running them. On the host, replaying calls `work`
  // itself, so it must capture by value whatever does not outlive the graph.
  virtual Graph capture(std::function<void()> work) = 0;
  // How many kernels `work` queues, without running them. Empty on the host, where kernels are plain calls.
  virtual std::optional<int64_t> count_launches(const std::function<void()>& work) = 0;
  // How long the device takes over what `work` queues, by its own clock.
  virtual double time_microseconds(const std::function<void()>& work) = 0;
  virtual MeasuredLimits measure_limits() = 0;
};

}  // namespace nybble
