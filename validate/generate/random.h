/* Seeded random numbers (SplitMix64). They use no libm, so a seed gives the same values on every
 * machine. Draw once per statement: C leaves the order of a call's arguments open. */
#ifndef MOEBIT_VALIDATE_GENERATE_RANDOM_H
#define MOEBIT_VALIDATE_GENERATE_RANDOM_H

#include <stdbool.h>
#include <stdint.h>

typedef struct moebit_random {
    uint64_t state;
} moebit_random;

static inline uint64_t moebit_random_bits(moebit_random *random)
{
    uint64_t z = random->state += 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31);
}

/* Different streams of one seed are unrelated. */
static inline moebit_random moebit_random_seeded(uint64_t seed, uint64_t stream)
{
    moebit_random random = {seed};
    random.state = moebit_random_bits(&random) ^ stream;
    random.state = moebit_random_bits(&random);
    return random;
}

/* From `low` to `high`, both included; at most 2^32 values. */
static inline int64_t moebit_random_between(moebit_random *random, int64_t low, int64_t high)
{
    return low + (int64_t)(((moebit_random_bits(random) >> 32) * (uint64_t)(high - low + 1)) >> 32);
}

static inline bool moebit_random_one_in(moebit_random *random, int64_t count)
{
    return moebit_random_between(random, 1, count) == 1;
}

/* In [0, 1). */
static inline float moebit_random_uniform(moebit_random *random)
{
    return (float)(moebit_random_bits(random) >> 40) * 0x1p-24f;
}

/* Mean 0 and variance 1: a sum of eight uniform values, so it stays within 4.9. */
static inline float moebit_random_normal(moebit_random *random)
{
    int32_t sum = -4 * 0xffff;
    for (int word = 0; word < 2; word++) {
        uint64_t bits = moebit_random_bits(random);
        for (int shift = 0; shift < 64; shift += 16)
            sum += (int32_t)((bits >> shift) & 0xffff);
    }
    return (float)sum * 0x1.3988e2p-16f; /* sqrt(12 / 8) / 2^16 */
}

#endif
