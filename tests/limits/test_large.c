/* Offsets that do not fit 32 bits. Each call is made on small tensors on the CPU, and then on large
 * ones, which must give the same rows.
 *
 *   test_limits_large BACKEND                 rows lie far apart, over 2^32 elements; cheap
 *   test_limits_large BACKEND BITS [PATTERN]  rows repeat until there are over 2^BITS elements */
#include "tests/limits/backend.h"
#include "tests/support/calls.h"
#include "tests/support/layer.h"
#include "tests/support/samples.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define SPREAD_ELEMENTS ((int64_t)1 << 32)
#define STRIDE_STEP 256
#define COMPARED_COPIES 256
#define MAX_BUFFERS 32

enum {
    ROWS = 7, /* no power of two, so that an offset which wraps lands on another row */
    COLS = 7168,
    SLOTS = 2,
};

static int bits; /* 0 for rows that lie apart */
static int64_t copies;
static moebit_context *small, *large;

static struct buffer {
    void *memory;
    size_t mapped; /* 0 for the context's memory */
    moebit_tensor expected, output;
} buffers[MAX_BUFFERS];
static int buffer_count;

static int64_t bytes_of(moebit_tensor tensor)
{
    return rows_of(tensor) * cols_of(tensor) * (int64_t)moebit_dtype_size(tensor.dtype);
}

static void *allocate(int64_t bytes)
{
    assert_true(buffer_count < MAX_BUFFERS);
    struct buffer *buffer = &buffers[buffer_count++];
    *buffer = (struct buffer){0};
    if (bits || moebit_context_settings(large)->backend == MOEBIT_BACKEND_CUDA) {
        moebit_status status = moebit_alloc(large, (size_t)bytes, &buffer->memory);
        if (status == MOEBIT_OUT_OF_MEMORY && !bits)
            skip();
        assert_ok(status);
        return buffer->memory;
    }
    void *mapping = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        skip();
    buffer->mapped = (size_t)bytes;
    return buffer->memory = mapping;
}

static int release(void **state)
{
    (void)state;
    while (buffer_count > 0) {
        const struct buffer *buffer = &buffers[--buffer_count];
        if (buffer->mapped)
            munmap(buffer->memory, buffer->mapped);
        else
            moebit_free(large, buffer->memory);
    }
    context = small;
    return 0;
}

static void copy(void *to, const void *from, int64_t bytes)
{
    assert_ok(moebit_copy(large, to, from, (size_t)bytes));
}

/* Ends the small call. A tensor of `elements` will pass the limit. */
static void begin_large(int64_t elements)
{
    copies = bits ? ((int64_t)1 << bits) / elements + 2 : 1;
    context = large;
}

/* Into the backend's memory as it is. */
static void move(moebit_tensor *tensor)
{
    if (tensor->dtype == MOEBIT_DTYPE_NONE)
        return;
    void *memory = allocate(bytes_of(*tensor));
    copy(memory, tensor->data, bytes_of(*tensor));
    tensor->data = memory;
}

static char *row_at(moebit_tensor tensor, int64_t row)
{
    const int64_t stride = tensor.row_stride ? tensor.row_stride : cols_of(tensor);
    return (char *)tensor.data + row * stride * (int64_t)moebit_dtype_size(tensor.dtype);
}

static void repeat(moebit_tensor *tensor)
{
    if (tensor->dtype == MOEBIT_DTYPE_NONE)
        return;
    const int64_t each = bytes_of(*tensor), all = each * copies;
    char *memory = allocate(all);
    copy(memory, tensor->data, each);
    for (int64_t done = each; done < all; done *= 2)
        copy(memory + done, memory, done < all - done ? done : all - done);
    tensor->data = memory;
    tensor->shape[0] *= copies;
}

static void enlarge(moebit_tensor *tensor)
{
    if (bits) {
        repeat(tensor);
        return;
    }
    const moebit_tensor given = *tensor;
    const int64_t rows = rows_of(given), size = (int64_t)moebit_dtype_size(given.dtype);
    tensor->row_stride = (SPREAD_ELEMENTS / (rows - 1) / STRIDE_STEP + 1) * STRIDE_STEP;
    tensor->data = allocate(((rows - 1) * tensor->row_stride + cols_of(given)) * size);
    for (int64_t row = 0; row < rows; row++)
        copy(row_at(*tensor, row), row_at(given, row), cols_of(given) * size);
}

/* It holds the small call's result, and is replaced by a large one that is not yet written. */
static void expect(moebit_tensor *output, void (*grow)(moebit_tensor *))
{
    const moebit_tensor expected = *output;
    *output = new_like(expected);
    grow(output);
    buffers[buffer_count - 1].expected = expected;
    buffers[buffer_count - 1].output = *output;
}

/* Copies from the first to the last, at even steps. */
static void assert_outputs(void)
{
    assert_ok(moebit_synchronize(large));
    for (const struct buffer *at = buffers; at < buffers + buffer_count; at++) {
        if (at->expected.dtype == MOEBIT_DTYPE_NONE)
            continue;
        const moebit_tensor got = new_like(at->expected);
        const int64_t rows = rows_of(got), held = rows_of(at->output) / rows;
        const int64_t run = at->output.row_stride ? 1 : rows;
        for (int64_t i = 0; i < COMPARED_COPIES && i < held; i++) {
            const int64_t which =
                held > COMPARED_COPIES ? i * (held - 1) / (COMPARED_COPIES - 1) : i;
            for (int64_t row = 0; row < rows; row += run)
                copy(row_at(got, row), row_at(at->output, which * rows + row),
                     bytes_of(got) / rows * run);
            if (memcmp(got.data, at->expected.data, (size_t)bytes_of(got)) != 0) {
                print_message("copy %lld of %lld\n", (long long)which, (long long)held);
                assert_same("an output", got, at->expected);
            }
        }
    }
    release(NULL);
}

static moebit_tensor tokens(int64_t rows)
{
    return sample(new_matrix(MOEBIT_DTYPE_BF16, rows, COLS), SAMPLE_SPREAD);
}

static void quantize(moebit_format format, moebit_scale_layout layout, const char *numerics)
{
    describe("%s, %s", moebit_choice_name("format", (int)format), numerics);
    const int64_t rows = layout == MOEBIT_SCALE_LAYOUT_LINEAR ? ROWS : 3 * 128;
    moebit_quantize_args args = quantize_args_for(format, tokens(rows), numerics);
    args.scale_layout = layout;
    args = quantized(with_unit_scale(args));
    args.global_scale_out = args.global_decode_scale_out = ABSENT;
    begin_large(rows * COLS);
    if (format == MOEBIT_FORMAT_NVFP4)
        move(&args.global_scale);
    enlarge(&args.x);
    expect(&args.data, enlarge);
    expect(&args.scale, format == MOEBIT_FORMAT_FP8_TENSOR ? move : repeat);
    assert_ok(moebit_quantize(large, &args));
    assert_outputs();
}

TEST(quantize_nvfp4)
{
    quantize(MOEBIT_FORMAT_NVFP4, MOEBIT_SCALE_LAYOUT_LINEAR, "exact");
    quantize(MOEBIT_FORMAT_NVFP4, MOEBIT_SCALE_LAYOUT_128X4, "hopper");
}

TEST(quantize_fp8)
{
    quantize(MOEBIT_FORMAT_MXFP8, MOEBIT_SCALE_LAYOUT_LINEAR, "hopper");
    quantize(MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_SCALE_LAYOUT_LINEAR, "hopper");
    quantize(MOEBIT_FORMAT_FP8_TENSOR, MOEBIT_SCALE_LAYOUT_LINEAR, "exact");
}

TEST(dequantize)
{
    const moebit_quantize_args codes =
        quantized(quantize_args_for(MOEBIT_FORMAT_MXFP8, tokens(ROWS), ""));
    moebit_dequantize_args args;
    moebit_dequantize_defaults(&args, sizeof args);
    args.format = codes.format, args.data = codes.data, args.scale = codes.scale;
    args.y = new_like(codes.x);
    assert_ok(moebit_dequantize(small, &args));
    begin_large(ROWS * COLS);
    enlarge(&args.data), enlarge(&args.scale);
    expect(&args.y, enlarge);
    assert_ok(moebit_dequantize(large, &args));
    assert_outputs();
}

static void norm(moebit_format format)
{
    describe("%s", moebit_choice_name("format", (int)format));
    moebit_norm_args args;
    moebit_norm_defaults(&args, sizeof args);
    args.numerics = numerics_of("hopper");
    args.format = format;
    args.x = tokens(ROWS), args.residual = tokens(ROWS);
    args.weight = normal(new_vector(MOEBIT_DTYPE_BF16, COLS), 1);
    args.y = format ? new_matrix(MOEBIT_DTYPE_U8, ROWS, COLS / 2) : new_like(args.x);
    args.y_scale = format ? new_matrix(MOEBIT_DTYPE_U8, ROWS, COLS / 16) : ABSENT;
    args.residual_out = new_like(args.x);
    assert_ok(moebit_norm(small, &args));
    begin_large(ROWS * COLS);
    enlarge(&args.x), enlarge(&args.residual), move(&args.weight);
    expect(&args.y, enlarge), expect(&args.residual_out, enlarge);
    if (format)
        expect(&args.y_scale, enlarge);
    assert_ok(moebit_norm(large, &args));
    assert_outputs();
}

TEST(norms)
{
    norm(MOEBIT_FORMAT_NONE);
    norm(MOEBIT_FORMAT_NVFP4);
}

/* Each of ROWS * SLOTS routes has a row of its own, within its copy. */
static moebit_tensor row_map(int64_t count)
{
    const int64_t routes = ROWS * SLOTS;
    moebit_tensor map = new_matrix(MOEBIT_DTYPE_I32, count * ROWS, SLOTS);
    for (int64_t route = 0; route < count * routes; route++)
        ((int32_t *)map.data)[route] = (int32_t)(route / routes * routes + route * 5 % routes);
    return map;
}

TEST(permute_rows)
{
    for (int inverse = 0; inverse < 2; inverse++) {
        moebit_permute_rows_args args;
        moebit_permute_rows_defaults(&args, sizeof args);
        args.inverse = inverse;
        args.row_map = row_map(1);
        args.expanded = tokens(ROWS * SLOTS), args.permuted = tokens(ROWS * SLOTS);
        assert_ok(moebit_permute_rows(small, &args));
        begin_large(ROWS * SLOTS * COLS);
        args.row_map = row_map(copies);
        move(&args.row_map);
        enlarge(inverse ? &args.permuted : &args.expanded);
        expect(inverse ? &args.expanded : &args.permuted, enlarge);
        assert_ok(moebit_permute_rows(large, &args));
        assert_outputs();
    }
}

TEST(finalize)
{
    for (int with_norm = 0; with_norm < 2; with_norm++) {
        moebit_finalize_args args;
        moebit_finalize_defaults(&args, sizeof args);
        args.numerics = numerics_of("hopper");
        args.rows = tokens(ROWS * SLOTS);
        args.row_map = row_map(1);
        args.weights = uniform(new_matrix(MOEBIT_DTYPE_F32, ROWS, SLOTS), 0.1f, 1);
        args.norm_variant = with_norm ? MOEBIT_NORM_SINGLE_ROUNDING : MOEBIT_NORM_NONE;
        args.residual = with_norm ? tokens(ROWS) : ABSENT;
        moebit_tensor *output = with_norm ? &args.norm_out : &args.y;
        *output = new_matrix(MOEBIT_DTYPE_BF16, ROWS, COLS);
        assert_ok(moebit_finalize(small, &args));
        begin_large(ROWS * COLS);
        args.row_map = row_map(copies);
        move(&args.row_map), repeat(&args.weights), enlarge(&args.rows);
        if (with_norm)
            enlarge(&args.residual);
        expect(output, enlarge);
        assert_ok(moebit_finalize(large, &args));
        assert_outputs();
    }
}

/* Those with tuned kernels, and the general path. */
static const struct {
    format_pair pair;
    const char *numerics;
} kinds[] = {
    {{MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, false}, "hopper"},
    {{MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, false}, "exact"},
    {{MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_BF16, false}, "hopper"},
    {{MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_FP8_BLOCK, false}, "hopper"},
};

/* A CPU would spend minutes on the last two. */
static int kind_count(void)
{
    return bits && moebit_context_settings(large)->backend != MOEBIT_BACKEND_CUDA ? 2
                                                                                  : COUNT(kinds);
}

static layer computed(layer l, int kind)
{
    describe("kind %d", kind);
    l.moe.numerics = numerics_of(kinds[kind].numerics);
    l.moe.y = new_like(l.moe.x);
    run_in_place(&l);
    return l;
}

static void run_on_many_tokens(layer l, int64_t elements, bool in_one_chunk)
{
    begin_large(elements);
    enlarge(&l.moe.x), repeat(&l.moe.topk_ids), repeat(&l.moe.topk_weights);
    expect(&l.moe.y, enlarge);
    l.moe.chunk_tokens = in_one_chunk ? (int32_t)rows_of(l.moe.x) : 0;
    run_in_place(&l);
    assert_outputs();
}

/* Most routes lead to other ranks, which keeps the arithmetic cheap. */
TEST(layer_of_many_tokens)
{
    for (int kind = 0; kind < kind_count(); kind++) {
        layer l = new_sized_layer(kinds[kind].pair, MOEBIT_ACTIVATION_SILU, 1152, 128);
        l = with_tokens(l, bits ? 61 : ROWS);
        fill(slice(l.moe.topk_ids, 2, rows_of(l.moe.x) - 4), -1);
        run_on_many_tokens(computed(l, kind), rows_of(l.moe.x) * hidden_size(&l), false);
    }
}

/* The rows of GEMM2 pass the limit in the workspace. */
TEST(layer_in_one_chunk)
{
    for (int kind = 0; bits && kind < kind_count(); kind++) {
        layer l = new_sized_layer(kinds[kind].pair, MOEBIT_ACTIVATION_SILU, 1152, 128);
        uniform(l.moe.topk_ids, 0, LAYER_EXPERTS - 1);
        run_on_many_tokens(computed(l, kind), LAYER_TOKENS * LAYER_TOP_K * hidden_size(&l), true);
    }
    if (!bits)
        skip();
}

/* The bytes of w13 pass the limit, and the tokens go to its last experts. */
TEST(layer_of_many_experts)
{
    for (int kind = 0; bits && kind < kind_count(); kind++) {
        layer l =
            new_sized_layer(kinds[kind].pair, MOEBIT_ACTIVATION_SILU,
                            kinds[kind].pair.weights == MOEBIT_FORMAT_FP8_BLOCK ? 2176 : 4224, 640);
        uniform(l.moe.topk_ids, 0, LAYER_EXPERTS - 1);
        l = computed(l, kind);
        moebit_weights_args *w = &l.weights;
        begin_large(bytes_of(w->w13));
        moebit_tensor *stacks[] = {&w->w13, &w->w13_scale, &w->w13_bias, &w->w13_global_scale,
                                   &w->w2,  &w->w2_scale,  &w->w2_bias,  &w->w2_global_scale};
        for (int i = 0; i < COUNT(stacks); i++)
            repeat(stacks[i]);
        l.moe.num_experts = (int32_t)w->w13.shape[0];
        for (int route = 0; route < LAYER_TOKENS * LAYER_TOP_K; route++)
            ((int32_t *)l.moe.topk_ids.data)[route] += l.moe.num_experts - LAYER_EXPERTS;
        move(&l.moe.x), move(&l.moe.topk_ids), move(&l.moe.topk_weights);
        expect(&l.moe.y, move);
        run_in_place(&l);
        assert_outputs();
    }
    if (!bits)
        skip();
}

int main(int count, char **words)
{
    if (count < 2)
        return 2;
    open_named_backend(words[1]);
    large = context;
    context = small = new_context(MOEBIT_BACKEND_CPU, MOEBIT_ISA_AUTO, 1);
    bits = count > 2 ? (int)strtol(words[2], NULL, 10) : 0;
    if (count > 3)
        cmocka_set_test_filter(words[3]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(quantize_nvfp4, release),
        cmocka_unit_test_teardown(quantize_fp8, release),
        cmocka_unit_test_teardown(dequantize, release),
        cmocka_unit_test_teardown(norms, release),
        cmocka_unit_test_teardown(permute_rows, release),
        cmocka_unit_test_teardown(finalize, release),
        cmocka_unit_test_teardown(layer_of_many_tokens, release),
        cmocka_unit_test_teardown(layer_in_one_chunk, release),
        cmocka_unit_test_teardown(layer_of_many_experts, release),
    };
    int failures = cmocka_run_group_tests(tests, NULL, close_backend);
    moebit_context_destroy(large);
    return failures != 0;
}
