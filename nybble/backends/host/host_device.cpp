#include "nybble/backends/host/host_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "nybble/backends/host/available_memory.h"
#include "nybble/core/byte_size.h"
#include "nybble/core/error.h"
#include "nybble/core/parallel_for.h"

namespace nybble::host {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kMebibyte = int64_t{1} << 20;

std::byte* align_up(std::byte* address, uintptr_t alignment) {
  return address + (-reinterpret_cast<uintptr_t>(address) & (alignment - 1));
}

// Streaming weights through small pages spends much of its time on address translation.
void prefer_huge_pages([[maybe_unused]] std::byte* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 * kMebibyte;
  if (bytes < 2 * kHugePage) return;
  std::byte* start = align_up(memory, kHugePage);
  madvise(start, (memory + bytes - start) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace

HostDevice::HostDevice(DeviceDescription description) : description_(std::move(description)) {
  description_.processors = thread_count();
  description_.memory_bytes = physical_memory();
}

int64_t HostDevice::free_memory() const {
  const int64_t available = available_memory();
  if (allocated_bytes_ == 0) return available;
  // The system still counts pages that were allocated but not yet touched as available.
  return std::clamp<int64_t>(available_when_empty_ - allocated_bytes_, 0, available);
}

Buffer HostDevice::allocate(int64_t bytes, std::string_view purpose) {
  require(bytes >= 0, "cannot allocate ", bytes, " bytes for ", purpose);
  const int64_t available = free_memory();
  if (allocated_bytes_ == 0) available_when_empty_ = available;
  // calloc maps large blocks afresh, so their pages cost nothing until they are touched.
  void* block = bytes <= available ? std::calloc(bytes + kAlignment, 1) : nullptr;
  if (block == nullptr) {
    fail("not enough memory for ", purpose, ": ", describe_bytes(bytes), " needed, ",
         describe_bytes(available), " free");
  }
  allocated_bytes_ += bytes;
  std::byte* memory = align_up(static_cast<std::byte*>(block), kAlignment);
  prefer_huge_pages(memory, bytes);
  return {memory, [this, block, bytes](std::byte*) {
            std::free(block);
            allocated_bytes_ -= bytes;
          }};
}

void HostDevice::upload(void* target, const void* source, int64_t bytes) {
  if (bytes > 0) std::memcpy(target, source, bytes);
}

void HostDevice::queue_copy(const RowCopy& copy) {
  for (int64_t row = 0; row < copy.count; ++row) {
    upload(static_cast<std::byte*>(copy.target) + row * copy.target_stride,
           static_cast<const std::byte*>(copy.source) + row * copy.source_stride, copy.bytes);
  }
}

void HostDevice::pack(const WeightMatrix& source, const PackedWeight& target, int64_t expert,
                      int64_t first_row) {
  if (source.recipe) return pack(materialize(source).matrix, target, expert, first_row);
  constexpr int64_t kRowsPerTask = 128;
  parallel_for(source.rows, kRowsPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) pack_row(source, row, target, expert, first_row + row);
  });
}

double HostDevice::time_microseconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

double HostDevice::best_seconds(int64_t attempts, const std::function<void()>& work) {
  double best = std::numeric_limits<double>::infinity();
  for (int64_t attempt = 0; attempt < attempts; ++attempt)
    best = std::min(best, time_microseconds(work) * 1e-6);
  return best;
}

MeasuredLimits HostDevice::measure_limits() {
  // Far more than the caches hold, where memory allows.
  const int64_t bytes = std::clamp<int64_t>(free_memory() / 4 / kMebibyte, 16, 1024) * kMebibyte;
  const Buffer buffer = allocate(bytes, "measuring the memory's speed");
  constexpr int64_t kChunk = 2 * kMebibyte;
  // Untouched pages would all be the one page of zeros.
  parallel_for(bytes, kChunk,
               [&](int64_t begin, int64_t end) { std::memset(buffer.get() + begin, 1, end - begin); });
  // The best of many short reads. A long one is seldom left undisturbed on a busy machine, where a short step
  // of the work that it is meant to bound may be.
  constexpr int64_t kChunksPerThread = 8;
  constexpr int64_t kPasses = 5;
  const int64_t window = std::min(bytes, kChunksPerThread * kChunk * description_.processors);
  const int64_t windows = bytes / window;
  std::atomic<uint64_t> checksum = 0;
  int64_t reads = 0;
  const double read_seconds = best_seconds(kPasses * windows, [&] {
    const std::byte* start = buffer.get() + reads++ % windows * window;
    parallel_for(window, kChunk,
                 [&](int64_t begin, int64_t end) { checksum += read_memory(start + begin, end - begin); });
  });
  const double copy_seconds = best_seconds(windows, [&] {
    std::byte* start = buffer.get() + reads++ % windows * window;
    parallel_for(window / 2, kChunk, [&](int64_t begin, int64_t end) {
      std::memcpy(start + window / 2 + begin, start + begin, end - begin);
    });
  });

  const int64_t runs = int64_t{8} * description_.processors;
  const double operations = run_arithmetic() * static_cast<double>(runs);
  const double arithmetic_seconds = best_seconds(kPasses, [&] {
    parallel_for(runs, 1, [&](int64_t, int64_t) { static_cast<void>(run_arithmetic()); });
  });
  return {static_cast<double>(window) / read_seconds, operations / arithmetic_seconds,
          static_cast<double>(window) / copy_seconds};
}

}  // namespace nybble::host
