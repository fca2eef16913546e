#pragma once

#include <memory>
#include <vector>

#include "nybble/backends/device.h"
#include "nybble/core/matrix_view.h"
#include "nybble/parallel/group.h"

namespace nybble {

// Exchanges of device memory between ranks. Each takes its place in the device's queue, where a graph can
// capture it, and every rank must make the same ones. Once the group has ended, their results mean nothing.
// Destroy any such graph first.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Local to this rank.
  virtual void clear(const MatrixView& values) = 0;
  // In place, with the padding between rows. Every rank gets the same bits.
  virtual void sum(const MatrixView& values) = 0;
  // From the leader.
  virtual void broadcast(std::span<std::byte> bytes) = 0;
};

// Every rank calls it. It returns once the link has passed check_link(), and fails if that takes two minutes.
// `device` and `group` must outlive the result. A group with no peers exchanges nothing.
std::unique_ptr<Communicator> connect(Device& device, Group& group);

// Refuses a link that does not deliver the right sums.
void check_link(Device& device, const Group& group, Communicator& communicator);

// The back ends' own, unchecked.
std::unique_ptr<Communicator> connect_hosts(Group& group);
std::unique_ptr<Communicator> connect_gpus(Device& device, Group& group);

// The ordinals of `count` GPUs, of which the first is this thread's. Refuses more than there are.
std::vector<int> choose_gpus(int count);
// For the devices that this thread opens from now on.
void use_gpu(int ordinal);

}  // namespace nybble
