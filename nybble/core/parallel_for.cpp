// A loop waits for its ranges, never for its threads: if a helper has no processor, the caller does the work.
// OpenMP's closing barrier needs every thread, which on a busy machine costs a time slice for each of a
// step's hundreds of loops, and which never opens in a forked child.
#include "nybble/core/parallel_for.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "nybble/core/event_count.h"
#include "nybble/core/portable.h"

namespace nybble {
namespace {

constexpr int kMostThreads = 1024;

int default_thread_count() {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  int64_t count = setting != nullptr ? std::strtoll(setting, nullptr, 10) : 0;
  if (count < 1) {
    cpu_set_t allowed;
    const bool known = sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
    count = known ? CPU_COUNT(&allowed) : int64_t{std::thread::hardware_concurrency()};
  }
  return static_cast<int>(std::clamp<int64_t>(count, 1, kMostThreads));
}

thread_local bool inside_loop = false;

struct Loop {
  int64_t count;
  int64_t grain;
  const std::function<void(int64_t, int64_t)>& body;
  std::atomic_flag failed;
  std::exception_ptr failure;

  [[nodiscard]] int64_t ranges() const { return ceil_div(count, grain); }

  void run_range(int64_t range) {
    const bool was_inside = std::exchange(inside_loop, true);
    try {
      body(range * grain, std::min(count, (range + 1) * grain));
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
    inside_loop = was_inside;
  }
};

// Hands out the ranges of one loop at a time.
class RangeQueue {
 public:
  void run(Loop& loop) {
    const uint32_t finished_loops = finished_.read();
    loop_ = &loop;
    unfinished_ = loop.ranges();
    unclaimed_ = loop.ranges();
    started_.announce();
    drain();
    finished_.wait(finished_loops);
  }

  void help_until_closed() {
    for (uint32_t seen = started_.read(); !closed_; seen = started_.read()) {
      drain();
      started_.wait(seen);
    }
  }

  void close() {
    closed_ = true;
    started_.announce();
  }

 private:
  // Only a claim makes loop_ safe to read: the loop cannot end until the claimed range has.
  void drain() {
    for (int64_t claim = unclaimed_--; claim > 0; claim = unclaimed_--) {
      loop_->run_range(loop_->ranges() - claim);
      if (--unfinished_ == 0) finished_.announce();
    }
  }

  detail::EventCount started_;
  detail::EventCount finished_;
  Loop* loop_ = nullptr;
  std::atomic<int64_t> unclaimed_ = 0;  // zero or less when there is no range to take
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> closed_ = false;
};

// One thread's helpers, started when first needed. They are detached, because a forked child has none to
// join.
class Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() { dismiss(); }

  [[nodiscard]] int size() const { return size_; }

  void resize(int size) {
    dismiss();
    size_ = std::clamp(size, 1, kMostThreads);
  }

  void run(Loop& loop) {
    if (!queue_) recruit();
    queue_->run(loop);
  }

 private:
  void recruit() {
    queue_ = std::make_shared<RangeQueue>();
    for (int members = 1; members < size_; ++members) {
      try {
        std::thread([queue = queue_] { queue->help_until_closed(); }).detach();
      } catch (const std::system_error&) {
        return;  // the system allows no more threads, and fewer will do
      }
    }
  }

  void dismiss() {
    if (queue_) std::exchange(queue_, nullptr)->close();
  }

  int size_ = default_thread_count();
  std::shared_ptr<RangeQueue> queue_;
};

Team& own_team() {
  thread_local Team team;
  return team;
}

}  // namespace

int thread_count() { return own_team().size(); }

void set_thread_count(int count) { own_team().resize(count); }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= grain) {
    if (count > 0) body(0, count);
    return;
  }
  Loop loop{count, grain, body};
  if (inside_loop) {
    for (int64_t range = 0; range < loop.ranges(); ++range) loop.run_range(range);
  } else {
    own_team().run(loop);
  }
  if (loop.failure) std::rethrow_exception(loop.failure);
}

}  // namespace nybble
