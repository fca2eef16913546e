#pragma once

#include <condition_variable>
#include <mutex>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

namespace nybble {

// The processes that share a model, as one of them sees it. Rank 0, the leader, has a socket to each
// follower. One thread at a time may send and receive, and any thread may end the group.
class Group {
 public:
  // A rank with no peers.
  Group() = default;
  // Takes the stream sockets over: the leader's to ranks 1, 2 ..., or a follower's one.
  Group(int rank, int ranks, std::vector<int> sockets, std::string nccl_library = {});
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] bool leads() const { return rank_ == 0; }
  [[nodiscard]] const std::string& nccl_library() const { return nccl_library_; }

  // These wait for the peer, and throw once the group has ended.
  void send(int peer, std::span<const std::byte> bytes);
  void receive(int peer, std::span<std::byte> bytes);
  // Every rank calls these. The first two give the followers the leader's bytes.
  void broadcast(std::span<std::byte> bytes);
  void broadcast_with_size(std::vector<std::byte>& bytes);
  int64_t least(int64_t value);
  void wait_for_all() { least(0); }

  // Wakes whoever waits for a peer. The first reason stands.
  void end(std::string reason);
  // The same, and gives the followers a few seconds to exit, so that their memory is free on return.
  void dismiss(std::string reason);
  [[nodiscard]] std::stop_token ending() const { return ending_.get_token(); }
  [[nodiscard]] std::string reason() const;
  // Throws the reason, if it has ended.
  void check() const;

 private:
  [[nodiscard]] int socket_to(int peer) const { return sockets_.at(leads() ? peer - 1 : peer); }
  void note_end(std::string reason, int how_to_shut);
  [[noreturn]] void lose(int peer);

  int rank_ = 0;
  int ranks_ = 1;
  std::vector<int> sockets_;
  std::string nccl_library_;
  std::stop_source ending_;

  mutable std::mutex mutex_;
  std::condition_variable has_reason_;
  std::string reason_;
};

}  // namespace nybble
