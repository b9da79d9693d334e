#define _DEFAULT_SOURCE /* for madvise */

#include "cpu/cpu.h"

#include "cpu/rounding.h"
#include "ref/ref.h"

#include <stdio.h>
#include <stdlib.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#define CHUNK_TOKENS 2048
#define HUGE_PAGE_BYTES ((uintptr_t)2 << 20)

static bool rounds_toward_zero(void)
{
    volatile float almost_one = 1, tiny = 0x1p-40f;
    moebit_fp_state saved;
    moebit_fp_enter(&saved);
    moebit_round_toward_zero(true);
    almost_one = almost_one - tiny;
    moebit_fp_leave(&saved);
    return almost_one < 1;
}

static void open_cpu(moebit_context *context)
{
    moebit_context_config *config = &context->config;
    const moebit_isa best = moebit_cpu_best_isa();
    config->isa = config->isa == MOEBIT_ISA_AUTO ? best : config->isa;
    moebit_cpu_kernels kernels = {0};
    if (!moebit_cpu_load_kernels(config->isa, &kernels)) {
        moebit_fail(context, MOEBIT_UNSUPPORTED, "isa %s is not available here; the best is %s",
                    moebit_choice_name("isa", (int)config->isa),
                    moebit_choice_name("isa", (int)best));
        return;
    }
    moebit_cpu *cpu = context->state = malloc(sizeof *cpu);
    if (!cpu) {
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "out of memory");
        return;
    }
    config->threads = moebit_cpu_threads(config->threads);
    *cpu = (moebit_cpu){kernels, rounds_toward_zero()};

    char name[64];
    moebit_cpu_name(name, sizeof name);
    (void)snprintf(context->description, sizeof context->description, "%s, %s, %d thread%s", name,
                   moebit_choice_name("isa", (int)config->isa), (int)config->threads,
                   config->threads == 1 ? "" : "s");
}

static void close_cpu(moebit_context *context)
{
    free(context->state);
}

/* Weights are read at the speed of memory, which small pages hold back. */
static void *alloc_huge(moebit_context *context, size_t bytes)
{
    moebit_backend_table host;
    moebit_ref_memory(&host);
    uint8_t *memory = host.alloc(context, bytes);
#ifdef MADV_HUGEPAGE
    const size_t skipped = -(uintptr_t)memory % HUGE_PAGE_BYTES;
    if (memory && bytes >= skipped + HUGE_PAGE_BYTES)
        (void)madvise(memory + skipped, (bytes - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES,
                      MADV_HUGEPAGE);
#endif
    return memory;
}

static void gemm(moebit_context *context, const moebit_gemm_job *job)
{
    moebit_cpu_multiply(context, job, NULL);
}

void moebit_cpu_backend(moebit_backend_table *table)
{
    moebit_ref_backend(table);
    moebit_cpu_stages(table);
    table->open = open_cpu;
    table->close = close_cpu;
    table->chunk_tokens = CHUNK_TOKENS;
    table->alloc = alloc_huge;
    table->packed_bytes = moebit_cpu_packed_bytes;
    table->pack = moebit_cpu_pack;
    table->gemm = gemm;
    table->splits = moebit_cpu_splits;
    table->gemm_shards = moebit_cpu_multiply_shards;
    table->fused_layer = moebit_cpu_fused_layer;
}
