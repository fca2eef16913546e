#include "nybble/parallel/group.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "nybble/core/error.h"

namespace nybble {
namespace {

std::span<std::byte> bytes_of(int64_t& value) { return std::as_writable_bytes(std::span(&value, 1)); }

// Returns false if the socket closes first.
template <class Byte, class Transfer>
bool transfer_all(std::span<Byte> bytes, Transfer transfer) {
  while (!bytes.empty()) {
    const ssize_t count = transfer(bytes);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    bytes = bytes.subspan(count);
  }
  return true;
}

}  // namespace

Group::Group(int rank, int ranks, std::vector<int> sockets, std::string nccl_library)
    : rank_(rank), ranks_(ranks), sockets_(std::move(sockets)), nccl_library_(std::move(nccl_library)) {}

Group::~Group() {
  for (const int socket : sockets_) close(socket);
}

void Group::send(int peer, std::span<const std::byte> bytes) {
  const auto send_some = [socket = socket_to(peer)](std::span<const std::byte> rest) {
    return ::send(socket, rest.data(), rest.size(), MSG_NOSIGNAL);
  };
  if (!transfer_all(bytes, send_some)) lose(peer);
}

void Group::receive(int peer, std::span<std::byte> bytes) {
  const auto receive_some = [socket = socket_to(peer)](std::span<std::byte> rest) {
    return recv(socket, rest.data(), rest.size(), 0);
  };
  if (!transfer_all(bytes, receive_some)) lose(peer);
}

void Group::broadcast(std::span<std::byte> bytes) {
  if (!leads()) return receive(0, bytes);
  for (int peer = 1; peer < ranks_; ++peer) send(peer, bytes);
}

void Group::broadcast_with_size(std::vector<std::byte>& bytes) {
  int64_t size = std::ssize(bytes);
  broadcast(bytes_of(size));
  bytes.resize(size);
  broadcast(bytes);
}

int64_t Group::least(int64_t value) {
  if (!leads()) send(0, bytes_of(value));
  for (int peer = 1; leads() && peer < ranks_; ++peer) {
    int64_t theirs = 0;
    receive(peer, bytes_of(theirs));
    value = std::min(value, theirs);
  }
  broadcast(bytes_of(value));
  return value;
}

void Group::end(std::string reason) { note_end(std::move(reason), SHUT_RDWR); }

void Group::dismiss(std::string reason) {
  constexpr int kExitMilliseconds = 5000;
  note_end(std::move(reason), SHUT_WR);
  for (const int socket : sockets_) {
    pollfd hang_up{.fd = socket, .events = POLLRDHUP};
    poll(&hang_up, 1, kExitMilliseconds);
  }
}

std::string Group::reason() const {
  const std::lock_guard lock(mutex_);
  return reason_;
}

void Group::check() const {
  if (ending_.stop_requested()) fail(reason());
}

void Group::note_end(std::string reason, int how_to_shut) {
  {
    const std::lock_guard lock(mutex_);
    if (reason_.empty()) reason_ = std::move(reason);
  }
  has_reason_.notify_all();
  if (!ending_.request_stop()) return;
  for (const int socket : sockets_) shutdown(socket, how_to_shut);
}

// Whoever watches the followers will soon know more, such as the error that one ended with.
void Group::lose(int peer) {
  if (leads()) {
    std::unique_lock lock(mutex_);
    has_reason_.wait_for(lock, std::chrono::seconds(2), [&] { return !reason_.empty(); });
  }
  end(concat("rank ", peer, " has ended"));
  fail(reason());
}

}  // namespace nybble
