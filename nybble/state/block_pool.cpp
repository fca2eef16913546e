#include "nybble/state/block_pool.h"

#include <utility>

#include "nybble/core/error.h"

namespace nybble {

void BlockPool::pool_with(BlockPool& lesser) {
  partner_ = &lesser;
  lesser.partner_ = this;
  lesser.first_ = capacity_;
}

int32_t BlockPool::take() {
  require(available() > 0, "the cache has no free block");
  const int32_t block = free_block();
  if (block >= std::ssize(blocks_)) blocks_.resize(block + 1);
  blocks_[block] = {.holders = 1};
  ++held_;
  return block;
}

void BlockPool::give_back(int32_t block) {
  Block& entry = blocks_[block];
  if (--entry.holders > 0) return;
  --held_;
  if (entry.prefix == kEmptyPrefix) return blank_.push_back(block);
  entry.idle_since = ++(is_lesser() ? partner_ : this)->clock_;
  idle_like(entry).emplace(entry.idle_since, block);
}

void BlockPool::publish(int32_t block, PrefixId prefix) {
  if (published_.try_emplace(prefix, block).second) blocks_[block].prefix = prefix;
}

int32_t BlockPool::find(PrefixId prefix) const {
  const auto entry = published_.find(prefix);
  return entry == published_.end() ? kNoBlock : entry->second;
}

void BlockPool::share(int32_t block) {
  if (blocks_[block].holders++ > 0) return;
  ++held_;
  idle_like(blocks_[block]).erase(blocks_[block].idle_since);
}

void BlockPool::disfavour(PrefixId prefix) {
  const int32_t block = find(prefix);
  if (block == kNoBlock || !std::exchange(blocks_[block].is_favoured, false)) return;
  if (is_idle(block)) idle_.insert(idle_favoured_.extract(blocks_[block].idle_since));
}

void BlockPool::forget_prefixes() {
  for (IdleBlocks* idle : {&idle_, &idle_favoured_}) {
    for (const auto& [since, block] : std::exchange(*idle, {})) blank_.push_back(block);
  }
  published_.clear();
  for (Block& block : blocks_) block.prefix = kEmptyPrefix;
}

// The others keep an eighth of the pool. Old favoured blocks would otherwise fill it, and no new prefix would
// last until a second request could show that it is shared.
BlockPool::IdleBlocks& BlockPool::next_to_lose_a_block() {
  if (idle_.empty()) return idle_favoured_;
  if (idle_favoured_.empty() || std::ssize(idle_) >= capacity_ / 8) return idle_;
  return idle_favoured_.begin()->first < idle_.begin()->first ? idle_favoured_ : idle_;
}

int32_t BlockPool::free_block() {
  if (has_blank_block()) return take_blank_block();
  if (partner_ == nullptr) return evict(next_to_lose_a_block());
  if (partner_->has_blank_block()) return partner_->take_blank_block();
  return (is_lesser() ? partner_ : this)->evict_from_either();
}

int32_t BlockPool::take_blank_block() {
  if (blank_.empty()) return static_cast<int32_t>(first_ + used_++);
  const int32_t block = blank_.back();
  blank_.pop_back();
  return block;
}

int32_t BlockPool::evict_from_either() {
  BlockPool& lesser = *partner_;
  if (std::ssize(lesser.idle_) * capacity_ > idle_count() * lesser.capacity_)
    return lesser.evict(lesser.idle_);
  if (idle_count() == 0) return lesser.evict(lesser.idle_favoured_);
  IdleBlocks& own = next_to_lose_a_block();
  IdleBlocks& favoured = lesser.idle_favoured_;
  return !favoured.empty() && favoured.begin()->first < own.begin()->first ? lesser.evict(favoured)
                                                                           : evict(own);
}

int32_t BlockPool::evict(IdleBlocks& idle) {
  const int32_t block = idle.extract(idle.begin()).mapped();
  published_.erase(blocks_[block].prefix);
  if (on_eviction_) on_eviction_(blocks_[block].prefix);
  return block;
}

}  // namespace nybble
