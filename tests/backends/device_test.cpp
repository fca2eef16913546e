#include <gmock/gmock.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cmath>
#include <fstream>

#include "nybble/backends/host/available_memory.h"
#include "tests/support/devices.h"

namespace nybble::test {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

class EveryDevice : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable(GetParam())) GTEST_SKIP() << *reason;
  }

  static Device& device() { return shared_device(GetParam()); }
};

TEST_P(EveryDevice, GivesZeroedAlignedMemory) {
  for (const int64_t bytes :
       {int64_t{1000}, int64_t{1000}, 5 * kMebibyte}) {  // the second may reuse the first
    const Buffer buffer = device().allocate(bytes, "a test");
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % 256, 0);
    std::vector<uint8_t> copy(bytes, 1);
    device().download(copy.data(), buffer.get(), bytes);
    EXPECT_EQ(std::ranges::count(copy, 0), bytes);
    std::ranges::fill(copy, 1);
    device().upload(buffer.get(), copy.data(), bytes);
    device().synchronize();
  }
}

TEST_P(EveryDevice, QueuedCopiesFollowTheirStrides) {
  const Buffer memory = device().allocate(8, "a test");
  const Buffer staging = device().allocate_staging(16);
  char* text = reinterpret_cast<char*>(staging.get());
  std::ranges::copy(std::string_view("ab-cd-"), text);
  device().queue_copy({memory.get(), text, 2, 2, 4, 3});
  device().queue_copy({text + 8, memory.get(), 8});
  device().queue_fence()();
  EXPECT_EQ(std::string_view(text + 8, 8), std::string_view("ab\0\0cd\0\0", 8));
}

TEST_P(EveryDevice, TooLittleMemoryNamesThePurposeAndSize) {
  EXPECT_THAT([] { device().allocate(int64_t{1} << 46, "the KV cache"); },
              testing::ThrowsMessage<Error>(
                  testing::AllOf(testing::HasSubstr("the KV cache"), testing::HasSubstr("64.0 TiB"))));
}

TEST_P(EveryDevice, LargeReadsAndProductsGiveFiniteLimits) {
  const MeasuredLimits limits = device().measure_limits();
  EXPECT_TRUE(std::isfinite(limits.bytes_per_second) && limits.bytes_per_second > 0);
  EXPECT_TRUE(std::isfinite(limits.copy_bytes_per_second) && limits.copy_bytes_per_second > 0);
  EXPECT_TRUE(std::isfinite(limits.flops_per_second) && limits.flops_per_second > 0);
}

INSTANTIATE_TEST_SUITE_P(, EveryDevice, testing::Values(Backend::kReference, Backend::kCpu, Backend::kCuda),
                         [](const auto& test) { return concat(name_of(test.param), "_device"); });

TEST(HostDevice, UntouchedMemoryCountsAsUsed) {
  const auto device = open_device("reference");
  const int64_t most = device->free_memory() / 3 * 2;
  const Buffer first = device->allocate(most, "the weights");
  EXPECT_THROW(device->allocate(most, "the KV cache"), Error);
}

// A made-up /proc and /sys, with 1000 MiB available.
class AvailableMemory : public testing::Test {
 protected:
  void SetUp() override {
    write("proc/meminfo", "MemTotal: 9999999 kB\nMemFree: 5 kB\nMemAvailable: 1024000 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }

  [[nodiscard]] int64_t available() const { return host::available_memory(root_); }

 private:
  std::filesystem::path root_ = concat(testing::TempDir(), "/nybble_memory_", getpid());
};

TEST_F(AvailableMemory, IsWhatTheKernelSays) { EXPECT_EQ(available(), 1000 * kMebibyte); }

TEST_F(AvailableMemory, HonoursAParentGroupAndCountsCachedFilesAsFree) {
  write("proc/self/cgroup", "0::/jobs/ours\n");
  write("sys/fs/cgroup/jobs/ours/memory.max", "max\n");
  write("sys/fs/cgroup/jobs/memory.max", "9000\n");
  write("sys/fs/cgroup/jobs/memory.current", "8000\n");
  write("sys/fs/cgroup/jobs/memory.stat", "anon 5000\ninactive_file 2000\nactive_file 1000\n");
  EXPECT_EQ(available(), 4000);
}

TEST_F(AvailableMemory, HonoursAVersion1GroupMountedAtTheRoot) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/memory\n4:memory:/docker/1234\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  EXPECT_EQ(available(), 6500);
}

TEST_F(AvailableMemory, HonoursTheAddressSpaceLimit) {
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_AS, &usual), 0);
  if (usual.rlim_cur != RLIM_INFINITY) GTEST_SKIP() << "the address space is already limited";
  // A limit too high to get in this process's way, and a claim that nearly all of it is mapped.
  constexpr int64_t kLimit = int64_t{1} << 56;
  write("proc/self/statm", concat((kLimit - kMebibyte) / sysconf(_SC_PAGESIZE), " 1 1\n"));
  const rlimit lowered{kLimit, usual.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &lowered), 0);
  EXPECT_EQ(available(), kMebibyte);
  EXPECT_EQ(setrlimit(RLIMIT_AS, &usual), 0);
}

}  // namespace
}  // namespace nybble::test
