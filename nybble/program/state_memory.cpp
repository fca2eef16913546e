#include "nybble/program/state_memory.h"

#include <map>
#include <utility>

namespace nybble {

StateMemory::StateMemory(Device& device, std::vector<StateKind> kinds, StateCapacity capacity)
    : kinds_(std::move(kinds)),
      layout_(kinds_),
      capacity_(std::move(capacity)),
      arena_(device, arena_bytes(), "the KV cache") {
  std::multimap<int64_t, std::byte*> lodgings;  // by their size
  for (std::byte* next_slot = arena_.take(all_slot_bytes()); const StateKind& kind : kinds_) {
    std::byte*& start = starts_.emplace_back();
    const auto* rows = std::get_if<Rows>(&kind);
    if (rows == nullptr) {
      start = std::exchange(next_slot, next_slot + std::get<Slot>(kind).padded_bytes());
    } else if (!lodges(*rows)) {
      lodgings.emplace(bytes_of(*rows), start = arena_.take(bytes_of(*rows)));
    }
  }
  for (size_t index = 0; index < kinds_.size(); ++index) {
    const auto* rows = std::get_if<Rows>(&kinds_[index]);
    if (rows != nullptr && lodges(*rows))
      starts_[index] = lodgings.extract(lodgings.lower_bound(bytes_of(*rows))).mapped();
  }
}

size_t StateMemory::table_of(StateId rows) const {
  return layout_.table_of(std::get<Rows>(kinds_[static_cast<size_t>(rows)]));
}

SlotView StateMemory::slots(StateId slot, const SlotRow* rows) const {
  return {starts_[static_cast<size_t>(slot)], layout_.slot_bytes(), rows};
}

int64_t StateMemory::pool_pages(size_t table) const {
  return layout_.pools_pages() ? capacity_.pages[0] + capacity_.pages[1] : capacity_.pages[table];
}

int64_t StateMemory::bytes_of(const Rows& rows) const {
  return (pool_pages(layout_.table_of(rows)) + 1) * layout_.page_bytes(rows);
}

int64_t StateMemory::all_slot_bytes() const {
  return (capacity_.slots + kUnpooledSlots) * layout_.slot_bytes();
}

int64_t StateMemory::arena_bytes() const {
  int64_t bytes = all_slot_bytes();
  for (const StateKind& kind : kinds_) {
    if (const auto* rows = std::get_if<Rows>(&kind); rows != nullptr && !lodges(*rows))
      bytes += Arena::footprint(bytes_of(*rows));
  }
  return bytes;
}

}  // namespace nybble
