target_sources(attnkit PRIVATE
  cache.cpp
  delta_mixer.cpp
  gdn.cpp
  inkling.cpp
  inkling_config.cpp
  kda.cpp
  layer.cpp
  model_config.cpp
  paged_pools.cpp
  projection.cpp
  seeded.cpp
  staged_step.cpp
  static.cpp
  static_config.cpp
  weights.cpp)
