target_sources(moebit_validate PRIVATE
  attempt.c
  edges.c
  fuzz.c
  matrix.c
  poison.c
  shrink.c
  strict_bounds.c
  strict_dot.c
  strict_layer.c
  strict_search.c
  strict_tokens.c
  strict_weights.c
  subset.c
  suite.c)
