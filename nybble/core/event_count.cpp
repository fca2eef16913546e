#include "nybble/core/event_count.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>

namespace nybble::detail {
namespace {

// Spans the gaps between a step's operations, and is far shorter than a time slice.
constexpr std::chrono::microseconds kSpinTime(50);

// Not std::atomic::wait, which yields first: on a busy machine that gives away a whole time slice.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

void EventCount::announce() {
  ++count_;
  if (sleepers_ > 0) futex(count_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void EventCount::wait(uint32_t seen) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (count_ != seen) return;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  ++sleepers_;
  while (count_ == seen) futex(count_, FUTEX_WAIT_PRIVATE, seen);
  --sleepers_;
}

}  // namespace nybble::detail
