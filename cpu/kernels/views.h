/* Vector loads and stores of the caller's tensors. `count` is how many columns are left: no more
 * than that are touched, and the other lanes read as 0. */
#ifndef MOEBIT_CPU_VIEWS_H
#define MOEBIT_CPU_VIEWS_H

#include "cpu/kernels/formats.h"

/* `width` is 1, 2 or 4 bytes. */
INLINE vint v_load_codes(const void *memory, int width, int64_t count)
{
    vint padded;
    if (__builtin_expect(count < LANES, 0)) {
        padded = vi_all(0);
        memory = memcpy(&padded, memory, (size_t)(count * width));
    }
    if (width == 4)
        return vi_load(memory);
    return width == 2 ? v_load_u16(memory) : v_load_u8(memory);
}

INLINE void v_store_codes(void *memory, int width, int64_t count, vint codes)
{
    vint spare;
    void *to = count < LANES ? &spare : memory;
    if (width == 4)
        memcpy(to, &codes, sizeof codes);
    else if (width == 2)
        v_store_u16(to, codes);
    else
        v_store_u8(to, codes);
    if (__builtin_expect(count < LANES, 0))
        memcpy(memory, &spare, (size_t)(count * width));
}

INLINE vfloat v_load_floats(const float *memory, int64_t count)
{
    return (vfloat)v_load_codes(memory, 4, count);
}

INLINE vfloat v_load(moebit_view view, int64_t row, int64_t col, int64_t count)
{
    const int64_t at = row * view.stride + col;
    if (view.dtype == MOEBIT_DTYPE_F32)
        return v_load_floats((const float *)view.data + at, count);
    const vint codes = v_load_codes((const uint16_t *)view.data + at, 2, count);
    return view.dtype == MOEBIT_DTYPE_BF16 ? v_bf16_decode(codes) : v_f16_decode(codes);
}

INLINE void v_store(moebit_view view, int64_t row, int64_t col, int64_t count, vfloat x)
{
    const int64_t at = row * view.stride + col;
    if (view.dtype == MOEBIT_DTYPE_F32)
        v_store_codes((float *)view.data + at, 4, count, (vint)v_canonical(x));
    else
        v_store_codes((uint16_t *)view.data + at, 2, count,
                      view.dtype == MOEBIT_DTYPE_BF16 ? v_bf16_encode(x) : v_f16_encode(x));
}

/* Zeroes the lanes from `count` on. */
INLINE vfloat v_keep(vfloat x, int64_t count)
{
    return count < LANES ? (vfloat)((vi_lanes() < (int32_t)count) & (vint)x) : x;
}

#endif
