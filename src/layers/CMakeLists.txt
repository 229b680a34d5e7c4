target_sources(attnkit PRIVATE
  cache.cpp
  delta_mixer.cpp
  gdn.cpp
  inkling.cpp
  inkling_config.cpp
  kda.cpp
  layer.cpp
  model_config.cpp
  projection.cpp
  seeded.cpp
  weights.cpp)
