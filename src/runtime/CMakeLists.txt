target_sources(attnkit PRIVATE page_ledger.cpp sequence_pool.cpp)
