# It knows no model or device, so it can be built alone under ThreadSanitizer.
nybble_library(scheduling
  SOURCES draft_policy.cpp engine_loop.cpp fair_queue.cpp mask_pacer.cpp mask_writer.cpp outbox.cpp prompt_lookup.cpp request.cpp
          scheduler.cpp sequence.cpp token_bans.cpp
  USES state)
