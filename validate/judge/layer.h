/* Reading a layer's case, and making it start at a later step. */
#ifndef MOEBIT_JUDGE_LAYER_H
#define MOEBIT_JUDGE_LAYER_H

#include "validate/judge/state.h"

/* The results of a step of the layer, ended by NULL. Without "out." they are the next inputs. */
const char *const *moebit_step_results(moebit_judge_step step);

/* Makes the results of `step` what the layer starts from. */
void moebit_feed(moebit_judge_state *judge, moebit_file *inputs, const moebit_file *results,
                 moebit_judge_step step);

void moebit_put_numerics(moebit_judge_state *judge, moebit_file *file,
                         const moebit_numerics *numerics);

/* Copies the keys that split a layer over ranks, or removes them if `from` is NULL. */
void moebit_put_ranks(moebit_judge_state *judge, moebit_file *file, const moebit_file *from);

/* The index in the stored weights of an expert id, or -1. */
int64_t moebit_place_of(moebit_judge_state *judge, const moebit_file *inputs, int64_t id);

/* The same for a row between the GEMMs, in a case whose routing is given. */
int64_t moebit_expert_of(moebit_judge_state *judge, const moebit_file *inputs, int64_t route);

/* One more than the largest id that the weights may hold. */
int64_t moebit_expert_count(moebit_judge_state *judge, const moebit_file *inputs);

/* The router's logits as F32 [T, E], or absent. */
moebit_tensor moebit_logits_of(moebit_judge_state *judge, moebit_pool *pool,
                               const moebit_file *inputs);

#endif
