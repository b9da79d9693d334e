/* The block product of nvfp4.h in floats, where every product and sum within a block is exact. */
#ifndef MOEBIT_CPU_NVFP4_C_H
#define MOEBIT_CPU_NVFP4_C_H

#define MAX_SPREAD MOEBIT_TOP_UNIT /* any */
#define CHAINS 2                   /* independent sums, to hide the latency of one */

typedef struct token_block {
    float elements[MOEBIT_NVFP4_BLOCK];
    float scale;
} token_block;

typedef struct weight_block {
    vfloat elements[MOEBIT_NVFP4_BLOCK];
} weight_block;

INLINE void unpack_token(const uint8_t *codes, token_block *token)
{
    for (int k = 0; k < MOEBIT_NVFP4_BLOCK; k++)
        token->elements[k] = token_element(codes, k);
}

INLINE weight_block unpack_weights(vint first, vint second, vfloat scale)
{
    weight_block weights;
    UNROLLED
    for (int k = 0; k < MOEBIT_NVFP4_BLOCK; k++)
        weights.elements[k] = weight_element(first, second, k) * scale;
    return weights;
}

INLINE vfloat block_product(const weight_block *weights, const token_block *token)
{
    vfloat sums[CHAINS];
    UNROLLED
    for (int k = 0; k < MOEBIT_NVFP4_BLOCK; k++)
        sums[k % CHAINS] = k < CHAINS ? weights->elements[k] * token->elements[k]
                                      : v_mul_add(weights->elements[k], v_all(token->elements[k]),
                                                  sums[k % CHAINS]);
    return sums[0] + sums[1];
}

#endif
