#pragma once

#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "nybble/core/error.h"
#include "nybble/parallel/group.h"

namespace nybble {

// Plain values from the leader to its followers, which run the same build. They are taken in the order put.
class Message {
 public:
  template <class Value>
  void put(const Value& value) {
    append(std::span(&value, 1));
  }

  template <class Value>
  void put_all(std::span<const Value> values) {
    put(values.size());
    append(values);
  }

  template <class Value>
  Value take() {
    Value value{};
    extract(std::span(&value, 1));
    return value;
  }

  template <class Value>
  std::vector<Value> take_all() {
    std::vector<Value> values(take<size_t>());
    extract(std::span(values));
    return values;
  }

  // The leader sends what it has put, and a follower waits for that.
  void broadcast(Group& group) { group.broadcast_with_size(bytes_); }

 private:
  template <class Value>
  void append(std::span<const Value> values) {
    static_assert(std::is_trivially_copyable_v<Value>);
    const size_t end = bytes_.size();
    bytes_.resize(end + values.size_bytes());
    if (!values.empty()) std::memcpy(&bytes_[end], values.data(), values.size_bytes());
  }

  template <class Value>
  void extract(std::span<Value> values) {
    require(values.size_bytes() <= bytes_.size() - taken_, "a message from rank 0 is too short");
    if (!values.empty()) std::memcpy(values.data(), &bytes_[taken_], values.size_bytes());
    taken_ += values.size_bytes();
  }

  std::vector<std::byte> bytes_;
  size_t taken_ = 0;
};

}  // namespace nybble
