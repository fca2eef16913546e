#pragma once

#include "nybble/layers/arena.h"
#include "nybble/program/operands.h"
#include "nybble/state/layout.h"

namespace nybble {

// A SlotUse's slots are one further on in memory, so that kNoBlock leads to the slot that stays zeros.
constexpr int32_t place_of_slot(int32_t slot) { return slot + 1; }

// The device memory behind StatePools. Each pool has one more block, which no sequence holds, for padding.
class StateMemory {
 public:
  StateMemory(Device& device, std::vector<StateKind> kinds, StateCapacity capacity);

  [[nodiscard]] int32_t scratch_page(size_t table) const { return static_cast<int32_t>(pool_pages(table)); }
  [[nodiscard]] int32_t scratch_slot() const { return static_cast<int32_t>(capacity_.slots); }

  [[nodiscard]] std::byte* pages(StateId rows) const { return starts_[static_cast<size_t>(rows)]; }
  [[nodiscard]] size_t table_of(StateId rows) const;
  [[nodiscard]] SlotView slots(StateId slot, const SlotRow* rows) const;

 private:
  [[nodiscard]] int64_t pool_pages(size_t table) const;
  // Whether these rows lie in the memory of others, and take none of their own.
  [[nodiscard]] bool lodges(const Rows& rows) const { return layout_.pools_pages() && rows.window > 0; }
  [[nodiscard]] int64_t bytes_of(const Rows& rows) const;
  [[nodiscard]] int64_t all_slot_bytes() const;
  [[nodiscard]] int64_t arena_bytes() const;

  std::vector<StateKind> kinds_;
  StateLayout layout_;
  StateCapacity capacity_;
  Arena arena_;
  std::vector<std::byte*> starts_;  // by StateId
};

}  // namespace nybble
