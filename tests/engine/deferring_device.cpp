#include "tests/engine/deferring_device.h"

#include <utility>
#include <vector>

#include "nybble/core/error.h"

namespace nybble::test {

// A queued launch may refer to its executor, which goes before the memory does. So freeing drops the queue.
Buffer DeferringDevice::allocate(int64_t bytes, std::string_view purpose) {
  require(!is_capturing_, "a graph cannot allocate");
  ++allocations;
  const auto memory = std::make_shared<Buffer>(inner_->allocate(bytes, purpose));
  return {memory->get(), [this, memory](std::byte*) {
            finished_ += std::ssize(std::exchange(queue_, {}));
            memory->reset();
          }};
}

void DeferringDevice::upload(void* target, const void* source, int64_t bytes) {
  const auto* first = static_cast<const std::byte*>(source);
  queue_launch(
      [=, this, copy = std::vector(first, first + bytes)] { inner_->upload(target, copy.data(), bytes); });
}

void DeferringDevice::download(void* target, const void* source, int64_t bytes) {
  synchronize();
  inner_->download(target, source, bytes);
}

void DeferringDevice::queue_copy(const RowCopy& copy) {
  ++copies;
  copied_bytes += copy.count * copy.bytes;
  queue_launch([this, copy] { inner_->queue_copy(copy); });
}

Fence DeferringDevice::queue_fence() {
  return [this, count = finished_ + std::ssize(queue_)] {
    run_until(count);
    if (queue_.empty()) ++idle_waits;
  };
}

Graph DeferringDevice::capture(std::function<void()> work) {
  ++graphs;
  return [this, launches = record(work)] { queue_.insert(queue_.end(), launches.begin(), launches.end()); };
}

double DeferringDevice::time_microseconds(const std::function<void()>& work) {
  return inner_->time_microseconds([&] {
    work();
    synchronize();
  });
}

DeferringDevice::Queue DeferringDevice::record(const std::function<void()>& work) {
  Queue earlier = std::exchange(queue_, {});
  is_capturing_ = true;
  work();
  is_capturing_ = false;
  return std::exchange(queue_, std::move(earlier));
}

void DeferringDevice::run_until(int64_t count) {
  require(!is_capturing_, "a graph cannot wait");
  for (; finished_ < count; ++finished_) {
    queue_.front()();
    queue_.pop_front();
  }
}

}  // namespace nybble::test
