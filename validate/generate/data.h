/* The properties of each kind of generated data. */
#ifndef MOEBIT_VALIDATE_GENERATE_DATA_H
#define MOEBIT_VALIDATE_GENERATE_DATA_H

#include "moebit/case.h"

#define MOEBIT_MOST_DATA_KINDS 16

typedef struct moebit_data_traits {
    bool exists;
    bool is_distribution; /* says only how values are drawn; other kinds build on Gaussian ones */
    bool has_specials;    /* zeros, subnormals, the largest values and beyond are planted */
    bool is_mild;         /* kernels that round in different places stay close */
} moebit_data_traits;

static inline moebit_data_traits moebit_describe_data(moebit_data data)
{
    switch (data) {
    case MOEBIT_DATA_GAUSSIAN:
    case MOEBIT_DATA_OUTLIERS:
        return (moebit_data_traits){.exists = true, .is_distribution = true, .is_mild = true};
    case MOEBIT_DATA_SPREAD:
    case MOEBIT_DATA_CANCELLING:
        return (moebit_data_traits){.exists = true, .is_distribution = true};
    case MOEBIT_DATA_EXTREME:
    case MOEBIT_DATA_NONFINITE:
        return (moebit_data_traits){.exists = true, .is_distribution = true, .has_specials = true};
    case MOEBIT_DATA_REALISTIC:
    case MOEBIT_DATA_STRICT:
        return (moebit_data_traits){.exists = true, .is_mild = true};
    case MOEBIT_DATA_EDGES:
        return (moebit_data_traits){.exists = true};
    }
    return (moebit_data_traits){.exists = false};
}

/* A bit for each kind that is a distribution. */
static inline uint32_t moebit_distribution_bits(void)
{
    uint32_t bits = 0;
    for (int data = 0; data < MOEBIT_MOST_DATA_KINDS; data++)
        bits |= (uint32_t)moebit_describe_data((moebit_data)data).is_distribution << data;
    return bits;
}

static inline int moebit_count_distributions(void)
{
    return __builtin_popcount(moebit_distribution_bits());
}

/* The one with that many before it. */
static inline moebit_data moebit_distribution(int64_t index)
{
    uint32_t bits = moebit_distribution_bits();
    for (; index > 0; index--)
        bits &= bits - 1;
    return (moebit_data)__builtin_ctz(bits);
}

#endif
