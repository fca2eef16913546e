#pragma once

#include <cstdint>
#include <filesystem>

namespace nybble::host {

// Bytes that this process can still use: the least of what the kernel calls available, what its control
// groups allow, and what is left of its address space. /proc and /sys are looked for under `root`.
int64_t available_memory(const std::filesystem::path& root = "/");

int64_t physical_memory();

}  // namespace nybble::host
