#include "nybble/engine/step_orders.h"

namespace nybble {

// A run is sent whole, and the follower points its spans at the arrays that come after.
void send_order(Group& group, StepOrder order, std::span<const SequenceRun> runs) {
  Message message;
  message.put(order);
  message.put_all(runs);
  for (const SequenceRun& run : runs) {
    message.put_all(run.tokens);
    for (const PageTable& table : run.tables) message.put_all<int32_t>(table);
    message.put_all(run.draws);
    message.put_all(run.scoring.tokens);
    message.put_all(run.slot.cuts);
  }
  message.broadcast(group);
}

ReceivedOrder::ReceivedOrder(Group& group) {
  Message message;
  message.broadcast(group);
  order_ = message.take<StepOrder>();
  runs_ = message.take_all<SequenceRun>();
  arrays_.reserve(runs_.size());
  for (SequenceRun& run : runs_) {
    Arrays& arrays = arrays_.emplace_back();
    run.tokens = arrays.tokens = message.take_all<int32_t>();
    arrays.tables.resize(run.tables.size());
    for (PageTable& table : arrays.tables) table = message.take_all<int32_t>();
    run.tables = arrays.tables;
    run.draws = arrays.draws = message.take_all<SamplingRow>();
    run.scoring.tokens = arrays.scored = message.take_all<int32_t>();
    run.slot.cuts = arrays.cuts = message.take_all<SlotCut>();
  }
}

}  // namespace nybble
