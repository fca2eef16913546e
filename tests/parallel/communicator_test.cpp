#include "nybble/parallel/communicator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <future>

#include "nybble/backends/backends.h"
#include "nybble/core/error.h"

namespace nybble {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class TwoRanks : public testing::Test {
 protected:
  static std::array<int, 2> open_sockets() {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "no sockets");
    return ends;
  }

  std::array<int, 2> sockets_ = open_sockets();
  Group leader_{0, 2, {sockets_[0]}};
  Group follower_{1, 2, {sockets_[1]}};
};

// It loses the last value of a large exchange.
class LossyCommunicator final : public Communicator {
 public:
  explicit LossyCommunicator(Group& group) : whole_(connect_hosts(group)) {}

  void clear(const MatrixView& values) override { whole_->clear(values); }
  void sum(const MatrixView& values) override {
    whole_->sum(values);
    if (values.columns > 1000) clear(values.slice_columns(values.columns - 1, 1));
  }
  void broadcast(std::span<std::byte> bytes) override { whole_->broadcast(bytes); }

 private:
  std::unique_ptr<Communicator> whole_;
};

TEST_F(TwoRanks, ALinkThatSpoilsASumIsRefused) {
  auto sound = std::async(std::launch::async, [&] {
    check_link(*open_device("reference"), follower_, *connect_hosts(follower_));
  });
  LossyCommunicator lossy(leader_);
  EXPECT_THAT(
      [&] { check_link(*open_device("reference"), leader_, lossy); },
      ThrowsMessage<Error>(HasSubstr("is broken: an all-reduce of 1048576 values gave 0 in place of")));
  EXPECT_NO_THROW(sound.get());
}

TEST_F(TwoRanks, EndingAGroupWakesBothSidesAndKeepsTheFirstReason) {
  auto waiting = std::async(std::launch::async, [&] { leader_.wait_for_all(); });
  leader_.end("the first");
  leader_.end("the second");
  EXPECT_THAT([&] { leader_.check(); }, ThrowsMessage<Error>("the first"));
  EXPECT_THROW(waiting.get(), Error);
  EXPECT_THAT([&] { follower_.wait_for_all(); }, ThrowsMessage<Error>("rank 0 has ended"));
}

}  // namespace
}  // namespace nybble
