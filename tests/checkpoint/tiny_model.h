/* Tiny checkpoints of every family, made from one set of experts in a temporary folder. */
#ifndef TESTS_CHECKPOINT_TINY_MODEL_H
#define TESTS_CHECKPOINT_TINY_MODEL_H

#include "tests/case/cases.h"
#include "tests/support/tensors.h"

/* Over ten experts, since names sort as text. With 2 I = H, a fused gate_up_proj is square. */
enum {
    EXPERTS = 12,
    SHARED = 2,
    HIDDEN = 64,
    WIDTH = 32
};

typedef struct tiny_model {
    /* As a case has them, the shared experts last. */
    moebit_tensor w13, w2, w13_bias, w2_bias, router, router_bias;
    const char *block; /* what the names of added tensors start with */
    moebit_file *file;
} tiny_model;

/* Also empties the folder "model", in which the model is saved. */
tiny_model new_model(moebit_dtype dtype, const char *block);

void add_tensor(const tiny_model *model, const char *name, moebit_tensor tensor);

/* `gate` may be NULL. */
void add_separate_experts(const tiny_model *model, const char *gate, const char *up,
                          const char *down);
void add_fused_experts(const tiny_model *model, const char *gate_up, const char *down,
                       bool transposed, bool interleaved);
void add_shared_expert(const tiny_model *model, const char *name, bool gated);

/* Qwen3's router and separate experts in layer 1. */
tiny_model new_qwen(void);
#define QWEN_CONFIG "{\"model_type\": \"qwen3_moe\", \"num_experts_per_tok\": 3}"

/* Closes the model's file. */
void save_model(const tiny_model *model, const char *name, const char *config);
void write_text(const char *path, const char *text);
void save_tokens(const char *path, const char *name, moebit_tensor x);

/* Runs the command with these words, which hold no spaces. Gives its exit status and its stderr. */
int run_moebit(const char *words, const char **messages);

/* `moebit import model -o case OPTIONS`, which must succeed. */
const moebit_file *imported(const char *options);

#endif
