/* The four approximate instructions on every input of a range, against an H100's results. */
#include "validate/selftest/selftest.h"

#include <stdlib.h>

#define CHUNK (1 << 22) /* divides every range */
#define CRC_POLYNOMIAL 0xedb88320U
#define SLICES 8

const moebit_checksum moebit_checksums[MOEBIT_CHECKSUM_COUNT] = {
    {MOEBIT_FUNCTION_RCP_APPROX, 0x3f800000, 0x40000000, 0xa9f2ecfc},   /* [1, 2) */
    {MOEBIT_FUNCTION_RSQRT_APPROX, 0x3f800000, 0x40800000, 0x9d0587e4}, /* [1, 4) */
    {MOEBIT_FUNCTION_EX2_APPROX, 0x3f800000, 0x40000000, 0x676486cd},   /* [1, 2) */
    {MOEBIT_FUNCTION_TANH_APPROX, 0x3b800000, 0x41000000, 0xda853919},  /* [2^-8, 8) */
};

typedef struct buffers {
    uint32_t table[SLICES][256]; /* a byte's remainder with that many bytes after it */
    uint32_t x[CHUNK];
    uint32_t y[CHUNK];
} buffers;

static void fill_table(uint32_t table[SLICES][256])
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int bit = 0; bit < 8 * SLICES; bit++) {
            remainder = remainder >> 1 ^ (remainder & 1 ? CRC_POLYNOMIAL : 0);
            table[bit / 8][byte] = remainder;
        }
    }
}

static uint32_t add_results(const buffers *memory, uint32_t state)
{
    const uint32_t(*table)[256] = memory->table;
    for (int i = 0; i < CHUNK; i += 2) {
        uint32_t low = memory->y[i] ^ state;
        uint32_t high = memory->y[i + 1];
        state = table[7][low & 0xff] ^ table[6][low >> 8 & 0xff] ^ table[5][low >> 16 & 0xff] ^
                table[4][low >> 24] ^ table[3][high & 0xff] ^ table[2][high >> 8 & 0xff] ^
                table[1][high >> 16 & 0xff] ^ table[0][high >> 24];
    }
    return state;
}

static moebit_status evaluate(moebit_staging *staging, moebit_function function, buffers *memory,
                              moebit_error *error)
{
    moebit_evaluate_args args;
    moebit_evaluate_defaults(&args, sizeof args);
    args.function = function;
    args.x = moebit_tensor_2d(memory->x, MOEBIT_DTYPE_F32, CHUNK / 4096, 4096);
    args.y = moebit_tensor_2d(memory->y, MOEBIT_DTYPE_F32, CHUNK / 4096, 4096);
    MOEBIT_PROPAGATE(moebit_staging_add(staging, "x", &args.x, false, 0, error));
    MOEBIT_PROPAGATE(moebit_staging_add(staging, "y", &args.y, true, 0, error));
    MOEBIT_PROPAGATE(
        moebit_context_status(staging->context, moebit_evaluate(staging->context, &args), error));
    return moebit_staging_fetch(staging, error);
}

moebit_status moebit_compute_checksum(moebit_context *context, const moebit_checksum *checksum,
                                      uint32_t *crc, moebit_error *error)
{
    buffers *memory = calloc(1, sizeof *memory);
    if (!memory)
        return moebit_error_memory(error);
    fill_table(memory->table);
    moebit_staging staging = {.context = context};
    moebit_status status = MOEBIT_OK;
    uint32_t state = UINT32_MAX;
    for (uint32_t first = checksum->first; first < checksum->end && status == MOEBIT_OK;
         first += CHUNK) {
        for (uint32_t i = 0; i < CHUNK; i++)
            memory->x[i] = first + i;
        status = evaluate(&staging, checksum->function, memory, error);
        state = add_results(memory, state);
    }
    moebit_staging_release(&staging);
    free(memory);
    *crc = ~state;
    return status;
}
