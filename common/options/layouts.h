/* The properties of the layouts of scales and of weights. */
#ifndef MOEBIT_COMMON_OPTIONS_LAYOUTS_H
#define MOEBIT_COMMON_OPTIONS_LAYOUTS_H

#include "moebit/layout.h"

typedef struct moebit_scale_layout_traits {
    int32_t row_multiple, col_multiple; /* what the extents are padded to */
    bool by_columns;                    /* so the stages reach it only through a linear copy */
} moebit_scale_layout_traits;

static inline moebit_scale_layout_traits moebit_describe_scale_layout(moebit_scale_layout layout)
{
    switch (layout) {
    case MOEBIT_SCALE_LAYOUT_128X4:
        return (moebit_scale_layout_traits){128, 4, false};
    case MOEBIT_SCALE_LAYOUT_8X4:
        return (moebit_scale_layout_traits){8, 4, false};
    case MOEBIT_SCALE_LAYOUT_TRANSPOSED:
        return (moebit_scale_layout_traits){1, 1, true};
    case MOEBIT_SCALE_LAYOUT_PACKED:
        return (moebit_scale_layout_traits){4, 4, true};
    case MOEBIT_SCALE_LAYOUT_LINEAR:
        break;
    }
    return (moebit_scale_layout_traits){1, 1, false};
}

static inline bool moebit_goes_by_columns(moebit_scale_layout layout)
{
    return moebit_describe_scale_layout(layout).by_columns;
}

typedef struct moebit_weight_layout_traits {
    bool of_kernel;                   /* and not of checkpoints, whose rows can be cut apart */
    bool up_first;                    /* where groups of gate and up rows alternate */
    moebit_scale_layout scale_layout; /* of scale bytes */
} moebit_weight_layout_traits;

static inline moebit_weight_layout_traits moebit_describe_weight_layout(moebit_weight_layout layout)
{
    switch (layout) {
    case MOEBIT_WEIGHT_LAYOUT_GATE_UP:
        return (moebit_weight_layout_traits){false, true, MOEBIT_SCALE_LAYOUT_LINEAR};
    case MOEBIT_WEIGHT_LAYOUT_TRTLLM:
    case MOEBIT_WEIGHT_LAYOUT_CUTEDSL:
    case MOEBIT_WEIGHT_LAYOUT_CUTLASS:
        return (moebit_weight_layout_traits){true, true, MOEBIT_SCALE_LAYOUT_128X4};
    case MOEBIT_WEIGHT_LAYOUT_MEGAMOE:
        return (moebit_weight_layout_traits){true, false, MOEBIT_SCALE_LAYOUT_128X4};
    case MOEBIT_WEIGHT_LAYOUT_INTERLEAVED:
        break;
    }
    return (moebit_weight_layout_traits){false, false, MOEBIT_SCALE_LAYOUT_LINEAR};
}

static inline bool moebit_is_kernel_layout(moebit_weight_layout layout)
{
    return moebit_describe_weight_layout(layout).of_kernel;
}

static inline moebit_scale_layout moebit_weight_scale_layout(moebit_weight_layout layout)
{
    return moebit_describe_weight_layout(layout).scale_layout;
}

#endif
