/* What the probes need from a GPU. Only probe/gpu/ knows CUDA, so tests can supply a simulation. */
#ifndef MOEBIT_PROBE_DEVICE_H
#define MOEBIT_PROBE_DEVICE_H

#include "io/error.h"
#include "moebit/dot.h"
#include "moebit/evaluate.h"

typedef enum probe_family {
    PROBE_MMA,
    PROBE_WGMMA,
    PROBE_SCALED_MMA,
    PROBE_TCGEN05,
    PROBE_TCGEN05_K96,
} probe_family;

typedef struct probe_instruction {
    const char *name;
    probe_family family;
    moebit_format a_format, b_format;
    int depth;                   /* its K */
    moebit_instruction selector; /* the `instruction` key that names it in a case */
    bool as_layer;               /* with the layer's layouts, scale selectors, widths and loads */
} probe_instruction;

#define PROBE_ROW_MULTIPLE 128

/* Tensors are in host memory, without row strides. `twin` asks for the software twin of a Blackwell
 * instruction. MOEBIT_UNSUPPORTED skips a probe, and MOEBIT_DEVICE_ERROR makes it a failed one. */
typedef struct probe_device probe_device;
struct probe_device {
    char description[384];
    int capability; /* 90 for sm_90 */
    void *state;

    /* One instruction for each pair of rows, whose number is a multiple of PROBE_ROW_MULTIPLE. */
    moebit_status (*multiply)(const probe_device *device, const probe_instruction *instruction,
                              bool twin, const moebit_dot_args *args, moebit_error *error);
    moebit_status (*evaluate)(const probe_device *device, bool twin,
                              const moebit_evaluate_args *args, moebit_error *error);
    /* All pairs of rows, by cuBLASLt. */
    moebit_status (*matmul)(const probe_device *device, const moebit_dot_args *args,
                            moebit_error *error);
};

/* The current CUDA device. Start from a zeroed struct, and close it whether or not this succeeds.
 */
moebit_status probe_open_gpu(probe_device *device, moebit_error *error);
void probe_close_gpu(probe_device *device);

#endif
