#include "validate/judge/state.h"

#include "common/numerics/formats.h"
#include "io/safetensors.h"
#include "io/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define TEXT_BYTES 1024

struct moebit_pool_block {
    struct moebit_pool_block *next;
    max_align_t data[];
};

const char *moebit_step_name(moebit_judge_step step)
{
    static const char *const names[] = {"route", "quantize", "gemm1", "activation", "requantize",
                                        "gemm2", "finalize", "norm",  "other"};
    return names[step];
}

void moebit_count_computation(moebit_judge_state *judge)
{
    if (judge->options.progress)
        judge->options.progress(judge->options.user, judge->task, ++judge->computations);
}

void moebit_pool_release(moebit_pool *pool)
{
    while (pool->blocks) {
        struct moebit_pool_block *next = pool->blocks->next;
        free(pool->blocks);
        pool->blocks = next;
    }
}

void *moebit_pool_take(moebit_judge_state *judge, moebit_pool *pool, int64_t count, size_t size)
{
    if (!moebit_judge_ok(judge))
        return NULL;
    struct moebit_pool_block *block = NULL;
    if ((uint64_t)count <= SIZE_MAX / 2 / size)
        block = calloc(1, sizeof *block + (size_t)count * size);
    if (!block) {
        judge->status = moebit_error_memory(judge->error);
        return NULL;
    }
    block->next = pool->blocks;
    pool->blocks = block;
    return block->data;
}

const char *moebit_report_text(moebit_judge_state *judge, const char *format, ...)
{
    char text[TEXT_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    size_t size = strlen(text) + 1;
    char *copy = moebit_pool_take(judge, judge->report, 1, size);
    return copy ? memcpy(copy, text, size) : "";
}

void moebit_append(char *text, size_t size, const char *format, ...)
{
    size_t length = strlen(text);
    va_list values;
    va_start(values, format);
    vsnprintf(text + length, size - length, format, values);
    va_end(values);
}

moebit_file *moebit_alias(moebit_judge_state *judge, const moebit_file *file)
{
    moebit_file *alias = NULL;
    MOEBIT_JUDGE_CALL(judge, moebit_file_alias(file, &alias, judge->error));
    return alias;
}

moebit_tensor moebit_tensor_named(moebit_judge_state *judge, const moebit_file *file,
                                  const char *name)
{
    moebit_tensor tensor = {0};
    MOEBIT_JUDGE_CALL(judge, moebit_file_view(file, name, &tensor, judge->error));
    return moebit_judge_ok(judge) ? tensor : (moebit_tensor){0};
}

void moebit_put_key(moebit_judge_state *judge, moebit_file *file, const char *key,
                    const char *value)
{
    MOEBIT_JUDGE_CALL(judge, moebit_file_set(file, key, value, judge->error));
}

void moebit_put_number(moebit_judge_state *judge, moebit_file *file, const char *key, float value)
{
    char text[MOEBIT_FLOAT_TEXT_SIZE];
    moebit_put_key(judge, file, key, moebit_float_text(value, text));
}

void moebit_put_tensor(moebit_judge_state *judge, moebit_file *file, const char *name,
                       moebit_tensor tensor)
{
    if (moebit_present(&tensor))
        MOEBIT_JUDGE_CALL(judge, moebit_file_borrow(file, name, &tensor, judge->error));
    else if (moebit_judge_ok(judge))
        moebit_file_remove(file, name);
}

moebit_tensor moebit_new_tensor(moebit_judge_state *judge, moebit_pool *pool, moebit_tensor like)
{
    if (!moebit_present(&like))
        return like;
    like.data =
        moebit_pool_take(judge, pool, moebit_count_elements(&like), moebit_dtype_size(like.dtype));
    return like.data ? like : (moebit_tensor){0};
}

moebit_tensor moebit_widened(moebit_judge_state *judge, moebit_pool *pool, moebit_tensor tensor)
{
    if (!moebit_present(&tensor))
        return tensor;
    moebit_tensor wide = tensor;
    wide.dtype = moebit_is_index(tensor.dtype) ? MOEBIT_DTYPE_I32 : MOEBIT_DTYPE_F32;
    wide = moebit_new_tensor(judge, pool, wide);
    int64_t count = wide.data ? moebit_count_elements(&wide) : 0;
    if (count > 0 && wide.dtype == tensor.dtype) {
        memcpy(wide.data, tensor.data, moebit_count_bytes(&wide));
        return wide;
    }
    for (int64_t i = 0; i < count; i++) {
        if (tensor.dtype == MOEBIT_DTYPE_BF16) {
            ((float *)wide.data)[i] = moebit_bf16_decode(((const uint16_t *)tensor.data)[i]);
            continue;
        }
        double value = moebit_element_value(&tensor, i);
        if (wide.dtype == MOEBIT_DTYPE_F32)
            ((float *)wide.data)[i] = (float)value;
        else
            ((int32_t *)wide.data)[i] = fabs(value) <= INT32_MAX ? (int32_t)value : -1;
    }
    return wide;
}
