#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "nybble/backends/backends.h"

namespace nybble::test {

// The reference device with a GPU's timing at its worst: nothing happens until something waits for it, and a
// graph keeps the arguments that it was captured with. So a result that is read too soon, a staging buffer
// that is reused too soon, or a graph that depends on the host gives a wrong answer here too.
class DeferringDevice final : public Device {
 public:
  [[nodiscard]] const DeviceDescription& description() const override {
    return stand_in ? *stand_in : inner_->description();
  }
  [[nodiscard]] void* stream() const override { return nullptr; }
  [[nodiscard]] int64_t free_memory() const override { return free_bytes.value_or(inner_->free_memory()); }

  Buffer allocate(int64_t bytes, std::string_view purpose) override;
  void upload(void* target, const void* source, int64_t bytes) override;
  void download(void* target, const void* source, int64_t bytes) override;
  void synchronize() override { run_until(finished_ + std::ssize(queue_)); }

  Buffer allocate_staging(int64_t bytes) override { return allocate(bytes, "staging"); }
  void queue_copy(const RowCopy& copy) override;
  Fence queue_fence() override;
  void queue_launch(const std::function<void()>& launch) override {
    if (!stand_in) queue_.push_back(launch);
  }
  void queue_aside(const std::function<void(void* stream)>& launch) override {
    ++launches_aside;
    aside_.push_back(launch);
  }
  void rejoin() override {
    for (const auto& launch : std::exchange(aside_, {})) queue_launch([launch] { launch(nullptr); });
  }

  void pack(const WeightMatrix& source, const PackedWeight& target, int64_t expert,
            int64_t first_row) override {
    if (!stand_in) inner_->pack(source, target, expert, first_row);
  }

  Graph capture(std::function<void()> work) override;
  std::optional<int64_t> count_launches(const std::function<void()>& work) override {
    return std::ssize(record(work));
  }
  double time_microseconds(const std::function<void()>& work) override;
  MeasuredLimits measure_limits() override { return inner_->measure_limits(); }

  std::optional<DeviceDescription> stand_in;  // that it claims to be, and then does none of the work
  int64_t graphs = 0;
  std::optional<int64_t> free_bytes;  // in place of the host's
  int64_t allocations = 0;
  int64_t launches_aside = 0;
  int64_t copies = 0;
  int64_t copied_bytes = 0;
  int64_t idle_waits = 0;  // for a fence that nothing was queued after

 private:
  using Queue = std::deque<std::function<void()>>;

  Queue record(const std::function<void()>& work);
  void run_until(int64_t count);

  std::unique_ptr<Device> inner_ = open_device("reference");
  Queue queue_;
  std::vector<std::function<void(void*)>> aside_;
  int64_t finished_ = 0;
  bool is_capturing_ = false;
};

}  // namespace nybble::test
