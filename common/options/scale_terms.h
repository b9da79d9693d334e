/* The properties of each convention for a layer's global scales. */
#ifndef MOEBIT_COMMON_OPTIONS_SCALE_TERMS_H
#define MOEBIT_COMMON_OPTIONS_SCALE_TERMS_H

#include "moebit/weights.h"

/* Whether the input scales come multiplied into the weights' scales, as kernels take them, or
 * apart, as checkpoints store them. */
static inline bool moebit_scales_are_folded(moebit_scale_terms terms)
{
    switch (terms) {
    case MOEBIT_SCALE_TERMS_TRTLLM:
    case MOEBIT_SCALE_TERMS_CUTEDSL:
    case MOEBIT_SCALE_TERMS_CUTLASS:
        return true;
    case MOEBIT_SCALE_TERMS_CHECKPOINT:
    case MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS:
        break;
    }
    return false;
}

#endif
