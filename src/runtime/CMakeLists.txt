target_sources(attnkit PRIVATE
  lookahead.cpp
  page_ledger.cpp
  pool_drafts.cpp
  pool_plan.cpp
  pool_run.cpp
  pool_sequences.cpp
  sequence_pool.cpp
  static_cache.cpp
  static_manager.cpp
  static_mask.cpp
  static_state.cpp)
