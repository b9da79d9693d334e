/* The decoder of each format of packed weights, for finite elements. */
#ifndef MOEBIT_CPU_PACKED_WEIGHTS_H
#define MOEBIT_CPU_PACKED_WEIGHTS_H

#include "cpu/kernels/packed.h"

/* The weights from element k on, which starts a word, to the end of its span. */
INLINE weight_chunk weights_at(const packed_strip *strip, int bits, int64_t k)
{
    const moebit_strip_layout *layout = &strip->layout;
    const uint64_t chunk = (uint64_t)k / MOEBIT_CHUNK, at = (uint64_t)k % MOEBIT_CHUNK;
    const uint8_t *header = strip->weights + chunk * layout->chunk_bytes;
    return (weight_chunk){header + layout->header_bytes +
                              (at >> layout->block_shift) * STRIP_ROWS * layout->scale_bytes,
                          header + strip->codes[chunk == strip->last_chunk] +
                              at * STRIP_ROWS * bits / 8};
}

INLINE bool needs_care(const packed_strip *strip, int64_t k)
{
    const uint8_t *header = strip->weights + (uint64_t)k / MOEBIT_CHUNK * strip->layout.chunk_bytes;
    return ((const moebit_chunk_header *)header)->careful_spans >>
               (uint64_t)k % MOEBIT_CHUNK / SPAN &
           1;
}

/* Kernels ask for as many bytes further on as they read, with scales and headers. They spread that
 * over their work, since a burst would make them wait. */
typedef struct prefetcher {
    const uint8_t *start;
    int64_t stride; /* bytes for an element of every row */
} prefetcher;

INLINE prefetcher prefetcher_at(const packed_strip *strip, int64_t k)
{
    const uint64_t bytes = (uint64_t)strip->layout.chunk_bytes;
    return (prefetcher){strip->weights + strip->ahead + k * bytes / MOEBIT_CHUNK,
                        (int64_t)(bytes / MOEBIT_CHUNK)};
}

/* Enough for elements of 16 bits. */
INLINE void prefetch_element(prefetcher ahead, int i)
{
    UNROLLED
    for (int line = 0; line < 2 * STRIP_ROWS; line += LINE_BYTES)
        if (i * 2 * STRIP_ROWS % LINE_BYTES == 0)
            __builtin_prefetch(ahead.start + i * ahead.stride + line);
}

/* All at once, for `count` elements of 4 bits. */
INLINE void prefetch_nibbles(const packed_strip *strip, int64_t k, int count)
{
    const int bytes = count / 2 * STRIP_ROWS * 9 / 8;
    UNROLLED
    for (int line = 0; line <= bytes; line += LINE_BYTES)
        __builtin_prefetch(prefetcher_at(strip, k).start + line);
}

/* From the weights at k to those `count` further on. */
INLINE weight_chunk advance(const packed_strip *strip, int bits, weight_chunk weights, int64_t k,
                            int count)
{
    if (__builtin_expect((k + count) % MOEBIT_CHUNK == 0, 0))
        return weights_at(strip, bits, k + count);
    const bool ends_block = ((k + count) & ((1 << strip->layout.block_shift) - 1)) == 0;
    return (weight_chunk){weights.scales +
                              (ends_block ? STRIP_ROWS * strip->layout.scale_bytes : 0),
                          weights.codes + count * bits / 8 * STRIP_ROWS};
}

/* A constant wherever it is used. */
typedef struct decoder {
    moebit_element_type type;
    bool careful; /* E4M3: see moebit_chunk_header. INT4 in a model: its scales are FP16 */
} decoder;

/* Calls function(decoder, ...) for the span of element k. */
#define WITH_DECODER(strip, k, function, ...)                             \
    do {                                                                  \
        const moebit_element_type type = (strip)->type;                   \
        if (type == MOEBIT_ELEMENT_BF16)                                  \
            function((decoder){MOEBIT_ELEMENT_BF16, false}, __VA_ARGS__); \
        else if (type == MOEBIT_ELEMENT_E4M3 && !needs_care(strip, k))    \
            function((decoder){MOEBIT_ELEMENT_E4M3, false}, __VA_ARGS__); \
        else if (type == MOEBIT_ELEMENT_E4M3)                             \
            function((decoder){MOEBIT_ELEMENT_E4M3, true}, __VA_ARGS__);  \
        else if (type == MOEBIT_ELEMENT_E2M1)                             \
            function((decoder){MOEBIT_ELEMENT_E2M1, false}, __VA_ARGS__); \
        else if (type == MOEBIT_ELEMENT_INT4)                             \
            function((decoder){MOEBIT_ELEMENT_INT4, false}, __VA_ARGS__); \
    } while (0)

/* Element i of a vector of rows, times `scale`. */
INLINE vfloat decode_weight(decoder format, weight_chunk weights, int i, int vector, vfloat scale)
{
    /* An entry has its own index where the code's lower bits land when its sign is put in place. */
#define ENTRY(index, bits) ((bits) ^ (index) << 28)
    static const int32_t e2m1[8] = {
        ENTRY(0, 0),          ENTRY(1, 0x3F000000), ENTRY(2, 0x3F800000), ENTRY(3, 0x3FC00000),
        ENTRY(4, 0x40000000), ENTRY(5, 0x40400000), ENTRY(6, 0x40800000), ENTRY(7, 0x40C00000)};
#undef ENTRY
    const int bits = moebit_element_width(format.type), shift = i * bits % 32;
    const vint word = weight_word(weights, i * bits / 32, vector), code = word >> shift;
    if (format.type == MOEBIT_ELEMENT_BF16)
        return shift ? (vfloat)(word & ~0xFFFF) : v_bf16_decode(word);
    if (format.type == MOEBIT_ELEMENT_E2M1)
        return (vfloat)(vi_look_up(e2m1, code) ^ vi_shift_left(code, 28)) * scale;
    if (format.type == MOEBIT_ELEMENT_INT4)
        return v_from_int(vi_shift_left(word ^ (int32_t)0x88888888, 28 - shift) >> 28) * scale;
    if (format.careful)
        return v_signed_value(v_decode_magnitude(code & 0x7F, 3, 7), code, 7) * scale;
    /* The fields of E4M3 in those of a float, whose bias is 120 more. */
    return (vfloat)(vi_shift_left(word, 24 - shift) >> 4 & (int32_t)0x87F00000) *
           (scale * 0x1p120f);
}

#endif
