// The host's devices exchange through the group's own sockets. The leader adds, in the order of the ranks.
#include <algorithm>
#include <functional>

#include "nybble/core/error.h"
#include "nybble/parallel/communicator.h"

namespace nybble {
namespace {

class HostCommunicator final : public Communicator {
 public:
  explicit HostCommunicator(Group& group) : group_(&group) {}

  void clear(const MatrixView& values) override {
    for (int64_t row = 0; row < values.rows; ++row) std::fill_n(values.row<float>(row), values.columns, 0.F);
  }

  void sum(const MatrixView& values) override {
    require(values.dtype == DType::kFloat32, "the host adds only float32, not ", name_of(values.dtype));
    const std::span<float> total(values.row<float>(0), values.rows * values.row_stride);
    if (!group_->leads()) group_->send(0, std::as_bytes(total));
    for (int peer = 1; group_->leads() && peer < group_->ranks(); ++peer) {
      part_.resize(total.size());
      group_->receive(peer, std::as_writable_bytes(std::span(part_)));
      std::ranges::transform(total, part_, total.begin(), std::plus());
    }
    group_->broadcast(std::as_writable_bytes(total));
  }

  void broadcast(std::span<std::byte> bytes) override { group_->broadcast(bytes); }

 private:
  Group* group_;
  std::vector<float> part_;
};

}  // namespace

std::unique_ptr<Communicator> connect_hosts(Group& group) {
  return std::make_unique<HostCommunicator>(group);
}

}  // namespace nybble
