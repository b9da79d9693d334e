/* The values that an element of h may take in a correct kernel, and whether they all give one
 * output. Private to the search for strict weights. */
#ifndef MOEBIT_VALIDATE_GENERATE_STRICT_BOUNDS_H
#define MOEBIT_VALIDATE_GENERATE_STRICT_BOUNDS_H

#include "validate/generate/strict/strict.h"

enum {
    GATE,
    UP
};

typedef struct interval {
    float low, high;
} interval;

/* One element of h, which is the product of a function of gate and a function of up. */
typedef struct element {
    uint64_t codes[2][2]; /* by half and run, 16 E2M1 codes */
    float sums[2];
    interval factors[2];
    bool pinned[2];
} element;

/* What the elements of a block are quantized by, and may not exceed. */
typedef struct scaling {
    interval decode;
    float block;
    float rival;  /* 4-over-6: the block scale that must lose, else 0 */
    bool to_four; /* 4-over-6: the leader is to become 4, not 6 */
    float cap;
} scaling;

/* The largest element of a block or row leads: it sets a scale. */
enum {
    FOLLOWS = 0,
    SETS_BLOCK = 1,
    SETS_DECODE = 2
};

/* The range of the activation's factor for this sum of gate or up, which includes `bias`. */
interval moebit_bound_factor(const moebit_strict *strict, int half, float sum, float bias);

float moebit_least_size(const moebit_strict *strict, const element *at);

/* Whether the element is at least `least` in size, and safe under `scale`, which a leader that
 * fits updates. */
bool moebit_element_fits(const moebit_strict *strict, const element *at, int role, float least,
                         scaling *scale);

#endif
