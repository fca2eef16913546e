#pragma once

#include <functional>
#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

#include "nybble/state/prefix_index.h"

namespace nybble {

constexpr int32_t kNoBlock = -1;

// Pages or slots, by number. A published block that nobody holds keeps its content until it is needed: the
// least recently used goes first, and favoured ones last. Of the blank ones, those that came back last go out
// first, so a host touches no more of its memory than it must.
class BlockPool {
 public:
  // `on_eviction` is told of each prefix whose block is taken for another use.
  explicit BlockPool(int64_t blocks, std::function<void(PrefixId)> on_eviction = {})
      : capacity_(blocks), on_eviction_(std::move(on_eviction)) {}

  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] int64_t held() const { return held_; }
  [[nodiscard]] int64_t available() const {
    return capacity_ - held_ + (partner_ != nullptr ? partner_->capacity_ - partner_->held_ : 0);
  }

  // From now on either takes the other's blocks too, and those of `lesser` are numbered after these. Its idle
  // blocks are kept in proportion to its capacity, but favoured ones for as long as this pool's. Neither may
  // have been used, or may move afterwards.
  void pool_with(BlockPool& lesser);

  // A block for the caller alone.
  int32_t take();
  void give_back(int32_t block);

  // Offers a held block, which nobody may write again, unless `prefix` has one already.
  void publish(int32_t block, PrefixId prefix);
  // Or kNoBlock. The caller does not hold it until share().
  [[nodiscard]] int32_t find(PrefixId prefix) const;
  // If so, sharing it reduces available().
  [[nodiscard]] bool is_idle(int32_t block) const { return blocks_[block].holders == 0; }
  void share(int32_t block);
  // A request is likely to resume from this held block.
  void favour(int32_t block) { blocks_[block].is_favoured = true; }
  // Takes that back for the block of `prefix`, if it has one.
  void disfavour(PrefixId prefix);
  void forget_prefixes();

 private:
  using IdleBlocks = std::map<uint64_t, int32_t>;  // by idle_since

  struct Block {
    int32_t holders = 0;
    bool is_favoured = false;
    PrefixId prefix = kEmptyPrefix;
    uint64_t idle_since = 0;
  };

  [[nodiscard]] bool has_blank_block() const { return !blank_.empty() || used_ < capacity_; }
  [[nodiscard]] int64_t idle_count() const { return std::ssize(idle_) + std::ssize(idle_favoured_); }
  [[nodiscard]] bool is_lesser() const { return first_ > 0; }
  int32_t free_block();
  int32_t take_blank_block();
  int32_t evict_from_either();
  int32_t evict(IdleBlocks& idle);
  IdleBlocks& idle_like(const Block& block) { return block.is_favoured ? idle_favoured_ : idle_; }
  IdleBlocks& next_to_lose_a_block();

  int64_t capacity_;
  std::function<void(PrefixId)> on_eviction_;
  BlockPool* partner_ = nullptr;
  int64_t first_ = 0;  // the number of its first block
  int64_t used_ = 0;   // of its own blocks, ever
  int64_t held_ = 0;
  uint64_t clock_ = 0;
  std::vector<Block> blocks_;  // by number, as far as it has ever taken one
  std::vector<int32_t> blank_;
  IdleBlocks idle_;
  IdleBlocks idle_favoured_;
  std::unordered_map<PrefixId, int32_t> published_;
};

}  // namespace nybble
