#pragma once

#include <atomic>
#include <cstdint>

namespace nybble::detail {

// Counts events, and lets threads wait for the next one. It has no lock that a fork could leave held.
class alignas(64) EventCount {
 public:
  [[nodiscard]] uint32_t read() const { return count_; }

  void announce();

  // Returns once read() differs from `seen`. It spins briefly, then sleeps.
  void wait(uint32_t seen);

 private:
  std::atomic<uint32_t> count_ = 0;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace nybble::detail
