/* Whether an approximate instruction or a conversion equals its model. */
#include "probe/recording.h"

#include "validate/selftest/selftest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define SWEEP_LOW_HALVES 64
#define CHUNK (SWEEP_LOW_HALVES << 16)
#define COLS 4096
#define KEPT 4096 /* a recording has this many ordinary inputs, and up to as many that differ */

typedef struct buffers {
    uint32_t x[CHUNK], measured[CHUNK], modelled[CHUNK];
    uint32_t kept[2 * KEPT];
    int kept_count;
} buffers;

/* Every upper half of an fp32, with lower halves on and beside each tie of a narrower format, and
 * random ones. */
static void fill_sweep(uint64_t seed, uint32_t *x)
{
    moebit_random random = moebit_random_seeded(seed, 0);
    for (uint32_t i = 0; i < CHUNK; i++) {
        uint32_t slot = i % SWEEP_LOW_HALVES;
        uint32_t low =
            slot % 4 == 3 ? (uint32_t)moebit_random_bits(&random) : (slot / 4 << 12) + slot % 4 - 1;
        x[i] = i / SWEEP_LOW_HALVES << 16 | (low & 0xffff);
    }
}

static moebit_evaluate_args arguments(const probe_item *item, const void *x, void *y, int rows,
                                      int cols)
{
    moebit_evaluate_args args;
    moebit_evaluate_defaults(&args, sizeof args);
    args.function = item->function;
    args.x = moebit_tensor_2d(x, MOEBIT_DTYPE_F32, rows, cols);
    args.y = moebit_tensor_2d(y, MOEBIT_DTYPE_F32, rows, cols);
    return args;
}

static moebit_status compare_chunk(const probe_setup *setup, const probe_item *item,
                                   buffers *memory, probe_finding *finding, moebit_error *error)
{
    moebit_evaluate_args args = arguments(item, memory->x, memory->measured, CHUNK / COLS, COLS);
    MOEBIT_PROPAGATE(setup->device->evaluate(setup->device, item->twin, &args, error));
    args.y.data = memory->modelled;
    MOEBIT_PROPAGATE(
        moebit_context_status(setup->host, moebit_evaluate(setup->host, &args), error));
    finding->samples += CHUNK;
    for (int i = 0; i < CHUNK; i++) {
        if (memory->measured[i] == memory->modelled[i])
            continue;
        if (finding->differing++ == 0)
            snprintf(finding->detail, sizeof finding->detail,
                     "0x%08" PRIx32 " gives 0x%08" PRIx32 ", not 0x%08" PRIx32, memory->x[i],
                     memory->measured[i], memory->modelled[i]);
        if (memory->kept_count < 2 * KEPT)
            memory->kept[memory->kept_count++] = memory->x[i];
    }
    return MOEBIT_OK;
}

/* An approximation's table is read in full over the range of its checksum. */
static moebit_status compare_all(const probe_setup *setup, const probe_item *item, buffers *memory,
                                 probe_finding *finding, moebit_error *error)
{
    fill_sweep(setup->seed, memory->x);
    moebit_random random = moebit_random_seeded(setup->seed, 1);
    while (memory->kept_count < KEPT)
        memory->kept[memory->kept_count++] =
            memory->x[moebit_random_between(&random, 0, CHUNK - 1)];
    MOEBIT_PROPAGATE(compare_chunk(setup, item, memory, finding, error));

    for (int i = 0; i < MOEBIT_CHECKSUM_COUNT; i++) {
        const moebit_checksum *range = &moebit_checksums[i];
        for (uint32_t first = range->first; range->function == item->function && first < range->end;
             first += CHUNK) {
            for (uint32_t j = 0; j < CHUNK; j++)
                memory->x[j] = first + j;
            MOEBIT_PROPAGATE(compare_chunk(setup, item, memory, finding, error));
        }
    }
    return MOEBIT_OK;
}

static moebit_status record(const probe_setup *setup, const probe_item *item, const buffers *memory,
                            probe_finding *finding, moebit_error *error)
{
    moebit_evaluate_args args = arguments(item, NULL, NULL, 1, memory->kept_count);
    MOEBIT_PROPAGATE(probe_start_recording(setup, item, "evaluate", finding, error));
    moebit_file *file = finding->recording;
    MOEBIT_PROPAGATE(probe_set_choice(file, "function", "function", item->function, error));
    MOEBIT_PROPAGATE(moebit_file_add(file, "x", &args.x, error));
    MOEBIT_PROPAGATE(moebit_file_add(file, "out.y", &args.y, error));
    memcpy(args.x.data, memory->kept, moebit_count_bytes(&args.x));
    return setup->device->evaluate(setup->device, item->twin, &args, error);
}

moebit_status probe_measure_function(const probe_setup *setup, const probe_item *item,
                                     probe_finding *finding, moebit_error *error)
{
    buffers *memory = calloc(1, sizeof *memory);
    if (!memory)
        return moebit_error_memory(error);
    moebit_status status = compare_all(setup, item, memory, finding, error);
    if (status == MOEBIT_OK)
        status = record(setup, item, memory, finding, error);
    free(memory);
    return status;
}
