/* Dot products that must be the same on every variant. */
#ifndef TESTS_CPU_DOTS_H
#define TESTS_CPU_DOTS_H

#include "tests/cpu/variants.h"

typedef struct matrix {
    moebit_format format;
    moebit_tensor data, scale;
} matrix;

static inline moebit_status call_dot(moebit_context *backend, const void *arguments)
{
    return moebit_dot(backend, arguments);
}

static inline moebit_dot_args dot_of(matrix a, matrix b, const char *numerics)
{
    moebit_dot_args args;
    moebit_dot_defaults(&args, sizeof args);
    args.numerics = numerics_of(numerics);
    args.a_format = a.format, args.a = fenced(a.data), args.a_scale = fenced(a.scale);
    args.b_format = b.format, args.b = fenced(b.data), args.b_scale = fenced(b.scale);
    args.d = new_matrix(MOEBIT_DTYPE_F32, rows_of(a.data), rows_of(b.data));
    return args;
}

/* Returns the result. */
static inline moebit_tensor assert_dots_agree(moebit_dot_args args)
{
    assert_all_agree(call_dot, &args, (moebit_tensor *[]){&args.d, NULL});
    return args.d;
}

#endif
