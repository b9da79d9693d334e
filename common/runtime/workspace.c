/* The context's scratch memory: measured, grown if need be, then handed out. */
#include "common/runtime/context.h"
#include "common/runtime/interrupt.h"

#define IMPOSSIBLE_BYTES ((size_t)PTRDIFF_MAX / 2)

void *moebit_take(moebit_context *context, int64_t count, size_t element_bytes)
{
    moebit_workspace *workspace = &context->workspace;
    const size_t start = workspace->used;
    const size_t room = IMPOSSIBLE_BYTES - start;
    if (count < 0 || (element_bytes != 0 && (uint64_t)count > room / element_bytes)) {
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "the workspace would not fit an address space");
    } else {
        const size_t bytes =
            (size_t)moebit_round_up(count * (int64_t)element_bytes, MOEBIT_ALIGNMENT);
        workspace->used += bytes < room ? bytes : room;
    }
    if (workspace->used > workspace->peak)
        workspace->peak = workspace->used;
    const uintptr_t base = workspace->measuring ? MOEBIT_ALIGNMENT : (uintptr_t)workspace->base;
    return (void *)(base + start);
}

static void grow(moebit_context *context, size_t needed)
{
    moebit_workspace *workspace = &context->workspace;
    size_t capacity = needed;
    if (!context->backend.device_memory) {
        context->backend.free(context, workspace->base);
        workspace->base = NULL;
        workspace->capacity = 0;
    } else if (capacity < workspace->capacity + workspace->capacity / 2) {
        capacity = workspace->capacity + workspace->capacity / 2;
    }
    uint8_t *base = context->backend.alloc(context, capacity);
    if (!base)
        return;
    /* A captured graph may still point into the old one. */
    if (workspace->base)
        workspace->retired[workspace->retired_count++] = workspace->base;
    workspace->base = base;
    workspace->capacity = capacity;
}

void moebit_reserve(moebit_context *context, moebit_composition *compose, const void *plan)
{
    moebit_workspace *workspace = &context->workspace;
    workspace->used = 0;
    workspace->peak = MOEBIT_ALIGNMENT;
    workspace->measuring = true;
    compose(context, plan);
    workspace->measuring = false;
    workspace->used = 0;
    if (moebit_ok(context) && workspace->peak > workspace->capacity)
        grow(context, workspace->peak);
}

void moebit_execute(moebit_context *context, moebit_composition *compose, const void *plan)
{
    moebit_reserve(context, compose, plan);
    moebit_context *outer = moebit_interruptible(context);
    if (moebit_ok(context) && !moebit_interrupted())
        compose(context, plan);
    moebit_interruptible(outer);
}

size_t moebit_context_workspace_bytes(const moebit_context *context)
{
    return context ? context->workspace.capacity : 0;
}
