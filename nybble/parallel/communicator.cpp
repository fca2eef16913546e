#include "nybble/parallel/communicator.h"

#include <chrono>
#include <thread>

#include "nybble/core/error.h"

namespace nybble {
namespace {

constexpr std::chrono::seconds kLongestStart{120};
constexpr std::string_view kRemedy =
    "; between PCIe cards the usual cause is ACS or the IOMMU, and NCCL_P2P_DISABLE=1 avoids it";

std::string_view remedy_for(const Device& device) {
  return device.description().backend == Backend::kCuda ? kRemedy : "";
}

// Ends the group, unless it is destroyed in time.
std::jthread start_alarm(Group& group, std::string reason) {
  return std::jthread([&group, reason = std::move(reason)](const std::stop_token& cancelled) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, cancelled, kLongestStart, [] { return false; });
    if (!cancelled.stop_requested()) group.end(reason);
  });
}

// Small whole numbers, whose sums are exact in any order.
float test_value(int rank, int64_t index) { return static_cast<float>((rank + 1) * (1 + index % 251)); }

}  // namespace

std::unique_ptr<Communicator> connect(Device& device, Group& group) {
  group.wait_for_all();  // planning may take one rank much longer than another
  const std::jthread alarm =
      start_alarm(group, concat("the first all-reduce between the ranks has not finished after ",
                                kLongestStart.count(), " s", remedy_for(device)));
  std::unique_ptr<Communicator> communicator =
      device.description().backend == Backend::kCuda ? connect_gpus(device, group) : connect_hosts(group);
  check_link(device, group, *communicator);
  return communicator;
}

// NCCL has one protocol for a token's few values, and another for a prompt's many.
void check_link(Device& device, const Group& group, Communicator& communicator) {
  for (const int64_t count : {1 << 8, 1 << 20}) {
    const int64_t bytes = count * size_of(DType::kFloat32);
    std::vector<float> values(count);
    for (int64_t index = 0; index < count; ++index) values[index] = test_value(group.rank(), index);
    const Buffer buffer = device.allocate(bytes, "checking the link between the ranks");
    device.upload(buffer.get(), values.data(), bytes);
    device.queue_launch(
        [&] { communicator.sum(MatrixView::dense(buffer.get(), DType::kFloat32, 1, count)); });
    device.queue_fence()();
    group.check();
    device.download(values.data(), buffer.get(), bytes);
    for (int64_t index = 0; index < count; ++index) {
      float expected = 0;
      for (int rank = 0; rank < group.ranks(); ++rank) expected += test_value(rank, index);
      require(values[index] == expected, "the link between the ranks is broken: an all-reduce of ", count,
              " values gave ", values[index], " in place of ", expected, remedy_for(device));
    }
  }
}

}  // namespace nybble
