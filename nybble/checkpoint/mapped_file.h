#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace nybble {

// Whether the folder has such an entry. A broken link counts, so that opening it reports the fault.
bool is_listed(const std::filesystem::path& path);

// A whole file, mapped read-only. Refuses anything but a regular file, and a Git LFS pointer in place of one.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] std::span<const std::byte> bytes() const { return {data_, size_}; }
  [[nodiscard]] std::string_view text() const { return {reinterpret_cast<const char*>(data_), size_}; }

  // Takes the pages of `range` out of the process; touching them reads them in again. Does nothing for memory
  // outside this file.
  void drop_pages(std::span<const std::byte> range) const;

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace nybble
