/* The kinds of input that go beyond an operation's own recipe. */
#ifndef MOEBIT_VALIDATE_GENERATE_DATA_KINDS_H
#define MOEBIT_VALIDATE_GENERATE_DATA_KINDS_H

#include "validate/generate/generator.h"

/* "strict" in a case on which every correct kernel gives the same bits. */
#define MOEBIT_INPUTS_KEY "inputs"

/* strict/layer.c and strict/dot.c. These take the place of the operation's recipe. */
void moebit_make_strict_layer(moebit_generator *generator, void *arguments);
void moebit_make_strict_dot(moebit_generator *generator, void *arguments);

/* edges.c. Rewrites the tokens and logits that the recipe has made. */
void moebit_make_edges(moebit_generator *generator);

/* poison.c. Each fills what a kernel must not read with NaN, if the generator asks for that. */
void moebit_poison_scales(const moebit_generator *generator, moebit_format format,
                          moebit_scale_layout layout, const moebit_tensor *linear,
                          const moebit_tensor *swizzled);
void moebit_poison_rows(moebit_generator *generator, int64_t hidden); /* of a finalize case */

/* Fails the generator as bad input. */
#define moebit_generator_refuse(generator, ...)                                    \
    do {                                                                           \
        if (moebit_generator_ok(generator))                                        \
            (generator)->status =                                                  \
                moebit_error_set((generator)->error, MOEBIT_INVALID, __VA_ARGS__); \
    } while (0)

/* Strict inputs are built from E2M1 values, which these elements hold. */
static inline bool moebit_has_strict_inputs(moebit_format format)
{
    const moebit_element_type type = moebit_element_of(format);
    return type == MOEBIT_ELEMENT_E2M1 || type == MOEBIT_ELEMENT_E4M3 ||
           type == MOEBIT_ELEMENT_E5M2 || type == MOEBIT_ELEMENT_BF16 ||
           type == MOEBIT_ELEMENT_F16 || type == MOEBIT_ELEMENT_F32;
}

#endif
