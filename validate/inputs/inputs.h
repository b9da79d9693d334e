/* The kinds of input that go beyond an operation's own recipe. */
#ifndef MOEBIT_VALIDATE_INPUTS_H
#define MOEBIT_VALIDATE_INPUTS_H

#include "validate/maker.h"

/* "strict" in a case on which every correct kernel gives the same bits. */
#define MOEBIT_INPUTS_KEY "inputs"

/* strict_layer.c and strict_dot.c. These take the place of the operation's recipe. */
void moebit_make_strict_layer(moebit_maker *maker, void *arguments);
void moebit_make_strict_dot(moebit_maker *maker, void *arguments);

/* edges.c. Rewrites the tokens and logits that the recipe has made. */
void moebit_make_edges(moebit_maker *maker);

/* poison.c. Each fills what a kernel must not read with NaN, if the maker asks for that. */
void moebit_poison_scales(const moebit_maker *maker, moebit_format format,
                          moebit_scale_layout layout, const moebit_tensor *linear,
                          const moebit_tensor *swizzled);
void moebit_poison_rows(moebit_maker *maker, int64_t hidden); /* of a finalize case */

/* Fails the maker as bad input. */
#define moebit_maker_refuse(maker, ...)                                                      \
    do {                                                                                     \
        if (moebit_maker_ok(maker))                                                          \
            (maker)->status = moebit_error_set((maker)->error, MOEBIT_INVALID, __VA_ARGS__); \
    } while (0)

#endif
