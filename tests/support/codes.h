/* The element types, from their field widths alone. */
#ifndef TESTS_SUPPORT_CODES_H
#define TESTS_SUPPORT_CODES_H

#include <stdint.h>

typedef struct element_type {
    const char *name;
    int exponent_bits;
    int fraction_bits;
    uint32_t largest;  /* the code of the largest finite value */
    uint32_t infinity; /* 0 if there is none */
    uint32_t overflow; /* what a conversion makes of larger magnitudes */
    uint32_t nan;      /* and of NaN */
} element_type;

extern const element_type F32, BF16, F16, E4M3, E5M2, E2M1;

/* The exponent of the least normal value. */
int least_exponent(const element_type *type);

float decode(const element_type *type, uint32_t code);
uint32_t encode(const element_type *type, float value);
float round_to(const element_type *type, float value);

float decode_e8m0(uint32_t code);
uint32_t encode_e8m0_up(float magnitude);

uint32_t bits_of(float value);
float float_of(uint32_t bits);

/* Subnormals become zeros of their sign. */
float flushed(float value);

#endif
