#include "nybble/core/parallel_for.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

namespace nybble {
namespace {

bool visits_each_once(int64_t count, int64_t grain) {
  std::vector<int> visits(count);
  parallel_for(count, grain, [&](int64_t begin, int64_t end) {
    EXPECT_EQ(begin % grain, 0);
    EXPECT_EQ(end, std::min(begin + grain, count));
    for (int64_t index = begin; index < end; ++index) ++visits[index];
  });
  return std::ranges::count(visits, 1) == count;
}

class ParallelFor : public testing::TestWithParam<int> {
 protected:
  void SetUp() override { set_thread_count(GetParam()); }
};

TEST_P(ParallelFor, CoversEveryIndexInLoopsThatFollowClosely) {
  for (int loop = 0; loop < 5000; ++loop) ASSERT_TRUE(visits_each_once(loop % 41, 1 + loop % 7));
}

TEST_P(ParallelFor, WakesEveryHelper) {
  for (int loop = 0; loop < 20; ++loop) {
    std::latch everyone(GetParam());
    std::vector<std::thread::id> threads(GetParam());
    parallel_for(GetParam(), 1, [&](int64_t index, int64_t) {
      threads[index] = std::this_thread::get_id();
      everyone.arrive_and_wait();
    });
    EXPECT_EQ(std::ranges::count(threads, std::this_thread::get_id()), 1);
  }
}

TEST_P(ParallelFor, RethrowsAndStaysUsable) {
  EXPECT_THROW(parallel_for(100, 1, [](int64_t, int64_t) { throw std::range_error("every range"); }),
               std::range_error);
  EXPECT_TRUE(visits_each_once(100, 1));
}

TEST_P(ParallelFor, NestedLoopsStayOnTheirThread) {
  std::atomic<int> at_home = 0;
  parallel_for(10, 1, [&](int64_t, int64_t) {
    const std::thread::id outer = std::this_thread::get_id();
    parallel_for(10, 1, [&](int64_t, int64_t) { at_home += std::this_thread::get_id() == outer ? 1 : 0; });
  });
  EXPECT_EQ(at_home, 100);
}

TEST_P(ParallelFor, ServesSeveralCallersAtOnce) {
  std::vector<std::jthread> callers(3);
  for (std::jthread& caller : callers) {
    caller = std::jthread([threads = GetParam()] {
      set_thread_count(threads);
      for (int loop = 0; loop < 500; ++loop) ASSERT_TRUE(visits_each_once(50, 3));
    });
  }
}

// A forked child inherits no helpers, so it is the extreme of a machine that is too busy to run them.
TEST_P(ParallelFor, DoesNotWaitForHelpersThatNeverRun) {
  ASSERT_TRUE(visits_each_once(100, 1));
  const auto run_in_child = [] {
    alarm(60);
    std::_Exit(visits_each_once(100, 1) ? 0 : 1);
  };
  EXPECT_EXIT(run_in_child(), testing::ExitedWithCode(0), "");
}

INSTANTIATE_TEST_SUITE_P(, ParallelFor, testing::Values(1, 2, 7), testing::PrintToStringParamName());

}  // namespace
}  // namespace nybble
