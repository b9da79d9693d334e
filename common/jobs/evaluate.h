/* The jobs that ref/evaluate.h defines. */
#ifndef MOEBIT_COMMON_JOBS_EVALUATE_H
#define MOEBIT_COMMON_JOBS_EVALUATE_H

#include "common/numerics/typed.h"
#include "moebit/evaluate.h"

typedef struct moebit_evaluate_job {
    int64_t rows, cols;
    moebit_function function;
    moebit_view x, y;
} moebit_evaluate_job;

#endif
