target_sources(attnkit PRIVATE
  lookahead.cpp
  page_ledger.cpp
  sequence_pool.cpp
  static_cache.cpp
  static_manager.cpp
  static_mask.cpp
  static_state.cpp)
