#include "tests/support/codes.h"

#include <float.h>
#include <math.h>
#include <string.h>

const element_type F32 = {"f32", 8, 23, 0x7f7fffff, 0x7f800000, 0x7f800000, 0x7fffffff};
const element_type BF16 = {"bf16", 8, 7, 0x7f7f, 0x7f80, 0x7f80, 0x7fff};
const element_type F16 = {"f16", 5, 10, 0x7bff, 0x7c00, 0x7c00, 0x7fff};
const element_type E4M3 = {"e4m3", 4, 3, 0x7e, 0, 0x7e, 0x7f};
const element_type E5M2 = {"e5m2", 5, 2, 0x7b, 0x7c, 0x7b, 0x7f};
const element_type E2M1 = {"e2m1", 2, 1, 7, 0, 7, 7};

static uint32_t sign_bit(const element_type *type)
{
    return 1u << (type->exponent_bits + type->fraction_bits);
}

int least_exponent(const element_type *type)
{
    return 2 - (1 << (type->exponent_bits - 1));
}

float decode(const element_type *type, uint32_t code)
{
    uint32_t magnitude = code & (sign_bit(type) - 1);
    uint32_t one = 1u << type->fraction_bits;
    int binade = (int)(magnitude / one);
    int quantum = least_exponent(type) - type->fraction_bits;
    float value;
    if (magnitude > type->largest)
        value = magnitude == type->infinity ? INFINITY : NAN;
    else if (binade == 0)
        value = (float)ldexp(magnitude, quantum);
    else
        value = (float)ldexp(one + magnitude % one, quantum + binade - 1);
    return code & sign_bit(type) ? -value : value;
}

uint32_t encode(const element_type *type, float value)
{
    if (isnan(value))
        return type->nan;
    uint32_t sign = signbit(value) ? sign_bit(type) : 0;
    if (isinf(value))
        return sign | type->overflow;
    int exponent = least_exponent(type);
    if (value != 0 && ilogbf(value) > exponent)
        exponent = ilogbf(value);
    /* Codes count quanta, and a carry out of the fraction lands on the next binade. */
    double quanta = rint(ldexp(fabsf(value), type->fraction_bits - exponent));
    double code = ldexp(exponent - least_exponent(type), type->fraction_bits) + quanta;
    return sign | (code > type->largest ? type->overflow : (uint32_t)code);
}

float round_to(const element_type *type, float value)
{
    return decode(type, encode(type, value));
}

float decode_e8m0(uint32_t code)
{
    return code == 255 ? NAN : ldexpf(1, (int)code - 127);
}

uint32_t encode_e8m0_up(float magnitude)
{
    if (isnan(magnitude))
        return 255;
    uint32_t code = 0;
    while (code < 254 && decode_e8m0(code) < magnitude)
        code++;
    return code;
}

uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

float flushed(float value)
{
    return fabsf(value) < FLT_MIN ? copysignf(0, value) : value;
}
