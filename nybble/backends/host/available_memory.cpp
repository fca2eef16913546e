#include "nybble/backends/host/available_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>

namespace nybble::host {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// The number that starts a file. Empty if the file is missing or says "max".
std::optional<int64_t> read_number(const fs::path& path) {
  int64_t number = 0;
  return std::ifstream(path) >> number ? std::optional(number) : std::nullopt;
}

// The number on the line that starts with `key`.
std::optional<int64_t> read_field(const fs::path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string word;
    int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line) >> word >> number && word == key) return number;
  }
  return std::nullopt;
}

struct ControlGroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* statistic_prefix;
};

constexpr ControlGroupFiles kVersion1 = {"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                         "memory.usage_in_bytes", "total_"};
constexpr ControlGroupFiles kVersion2 = {"sys/fs/cgroup", "memory.max", "memory.current", ""};

int64_t group_headroom(const fs::path& folder, const ControlGroupFiles& files) {
  const auto limit = read_number(folder / files.limit);
  if (!limit) return kUnlimited;
  int64_t used = read_number(folder / files.usage).value_or(0);
  // Cached files, such as a mapped checkpoint, count as used but give way when memory is needed.
  for (const std::string cache : {"active_file", "inactive_file"}) {
    used -= read_field(folder / "memory.stat", files.statistic_prefix + cache).value_or(0);
  }
  return *limit - std::max<int64_t>(used, 0);
}

// A limit binds every group below it, so this looks at each group from the root down to the process's own.
int64_t control_group_headroom(const fs::path& root) {
  int64_t headroom = kUnlimited;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // "id:controllers:/path"
    const size_t path_start = line.find(":/");
    const bool unified = line.starts_with("0::");
    if (path_start == std::string::npos || !(unified || line.find("memory") < path_start)) continue;
    const ControlGroupFiles& files = unified ? kVersion2 : kVersion1;
    fs::path folder = root / files.mount;
    headroom = std::min(headroom, group_headroom(folder, files));
    for (const fs::path& part : fs::path(line.substr(path_start + 2))) {
      folder /= part;
      headroom = std::min(headroom, group_headroom(folder, files));
    }
  }
  return headroom;
}

int64_t address_space_headroom(const fs::path& root) {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur >= static_cast<rlim_t>(kUnlimited))
    return kUnlimited;
  const int64_t mapped_pages = read_number(root / "proc/self/statm").value_or(0);
  return static_cast<int64_t>(limit.rlim_cur) - mapped_pages * sysconf(_SC_PAGESIZE);
}

// There, Linux has only a virtual machine's share of the memory, and the GPU's comes from Windows.
bool runs_under_wsl(const fs::path& root) {
  std::string release;
  std::ifstream(root / "proc/sys/kernel/osrelease") >> release;
  return release.find("microsoft") != std::string::npos;
}

}  // namespace

int64_t physical_memory() { return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

int64_t available_memory(const fs::path& root) {
  const auto kibibytes = read_field(root / "proc/meminfo", "MemAvailable:");
  const int64_t system = kibibytes ? *kibibytes * 1024 : physical_memory();
  return std::max<int64_t>(0, std::min({system, control_group_headroom(root), address_space_headroom(root)}));
}

int64_t available_gpu_memory(const DeviceDescription& gpu, int64_t reported_free, const fs::path& root) {
  if (!gpu.integrated || runs_under_wsl(root)) return reported_free;
  return std::min(available_memory(root), gpu.memory_bytes);
}

}  // namespace nybble::host
