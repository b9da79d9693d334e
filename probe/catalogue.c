/* Every probe, and the GPUs that it applies to. */
#include "probe/probe.h"

#include <limits.h>
#include <stdio.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define FORMATS(a, b) MOEBIT_FORMAT_##a, MOEBIT_FORMAT_##b
#define NATIVE MOEBIT_INSTRUCTION_NATIVE

static const probe_instruction instructions[] = {
    {"mma-bf16", PROBE_MMA, FORMATS(BF16, BF16), 16, NATIVE, false},
    {"mma-fp16", PROBE_MMA, FORMATS(FP16, FP16), 16, NATIVE, false},
    {"mma-e4m3", PROBE_MMA, FORMATS(E4M3, E4M3), 32, MOEBIT_INSTRUCTION_MMA_SYNC, false},
    {"mma-e5m2", PROBE_MMA, FORMATS(E5M2, E5M2), 32, MOEBIT_INSTRUCTION_MMA_SYNC, false},
    {"mma-e4m3-e5m2", PROBE_MMA, FORMATS(E4M3, E5M2), 32, MOEBIT_INSTRUCTION_MMA_SYNC, false},
    {"wgmma-bf16", PROBE_WGMMA, FORMATS(BF16, BF16), 16, NATIVE, false},
    {"wgmma-fp16", PROBE_WGMMA, FORMATS(FP16, FP16), 16, NATIVE, false},
    {"wgmma-e4m3", PROBE_WGMMA, FORMATS(E4M3, E4M3), 32, NATIVE, false},
    {"wgmma-e5m2", PROBE_WGMMA, FORMATS(E5M2, E5M2), 32, NATIVE, false},
    {"wgmma-e4m3-e5m2", PROBE_WGMMA, FORMATS(E4M3, E5M2), 32, NATIVE, false},
    {"mma-nvfp4", PROBE_SCALED_MMA, FORMATS(NVFP4, NVFP4), 64, NATIVE, false},
    {"mma-mxfp4", PROBE_SCALED_MMA, FORMATS(MXFP4, MXFP4), 64, NATIVE, false},
    {"mma-mxfp8", PROBE_SCALED_MMA, FORMATS(MXFP8, MXFP8), 32, NATIVE, false},
    {"mma-mxfp4-mxfp8", PROBE_SCALED_MMA, FORMATS(MXFP4, MXFP8), 32, NATIVE, false},
    {"mma-mxfp8-mxfp4", PROBE_SCALED_MMA, FORMATS(MXFP8, MXFP4), 32, NATIVE, false},
    {"mma-mxfp4-k32", PROBE_SCALED_MMA, FORMATS(MXFP4, MXFP4), 32, MOEBIT_INSTRUCTION_MXF8F6F4,
     false},
    {"mma-layer-mxfp4", PROBE_SCALED_MMA, FORMATS(MXFP4, MXFP8), 32, NATIVE, true},
    {"mma-layer-mxfp8", PROBE_SCALED_MMA, FORMATS(MXFP8, MXFP8), 32, NATIVE, true},
    {"mma-layer-mxf4", PROBE_SCALED_MMA, FORMATS(MXFP4, MXFP4), 64, NATIVE, true},
    {"tcgen05-bf16", PROBE_TCGEN05, FORMATS(BF16, BF16), 16, NATIVE, false},
    {"tcgen05-fp16", PROBE_TCGEN05, FORMATS(FP16, FP16), 16, NATIVE, false},
    {"tcgen05-e4m3", PROBE_TCGEN05, FORMATS(E4M3, E4M3), 32, NATIVE, false},
    {"tcgen05-e5m2", PROBE_TCGEN05, FORMATS(E5M2, E5M2), 32, NATIVE, false},
    {"tcgen05-nvfp4", PROBE_TCGEN05, FORMATS(NVFP4, NVFP4), 64, NATIVE, false},
    {"tcgen05-mxfp4", PROBE_TCGEN05, FORMATS(MXFP4, MXFP4), 64, NATIVE, false},
    {"tcgen05-mxfp8", PROBE_TCGEN05, FORMATS(MXFP8, MXFP8), 32, NATIVE, false},
    {"tcgen05-mxfp4-mxfp8", PROBE_TCGEN05, FORMATS(MXFP4, MXFP8), 32, NATIVE, false},
    {"tcgen05-mxfp8-mxfp4", PROBE_TCGEN05, FORMATS(MXFP8, MXFP4), 32, NATIVE, false},
    {"tcgen05-mxfp4-k32", PROBE_TCGEN05, FORMATS(MXFP4, MXFP4), 32, MOEBIT_INSTRUCTION_MXF8F6F4,
     false},
    {"tcgen05-layer-nvfp4", PROBE_TCGEN05, FORMATS(NVFP4, NVFP4), 64, NATIVE, true},
    {"tcgen05-layer-mxfp4", PROBE_TCGEN05, FORMATS(MXFP4, MXFP8), 32, NATIVE, true},
    {"tcgen05-layer-mxfp8", PROBE_TCGEN05, FORMATS(MXFP8, MXFP8), 32, NATIVE, true},
    {"tcgen05-layer-mxf4", PROBE_TCGEN05, FORMATS(MXFP4, MXFP4), 64, NATIVE, true},
    {"tcgen05-layer-e4m3", PROBE_TCGEN05, FORMATS(E4M3, E4M3), 32, NATIVE, true},
    {"tcgen05-layer-bf16", PROBE_TCGEN05, FORMATS(BF16, BF16), 16, NATIVE, true},
    {"tcgen05-nvfp4-k96", PROBE_TCGEN05_K96, FORMATS(NVFP4, NVFP4), 96, MOEBIT_INSTRUCTION_K96,
     false},
};

static const probe_family blackwell_families[] = {PROBE_SCALED_MMA, PROBE_TCGEN05,
                                                  PROBE_TCGEN05_K96};

#define FIRST_FP8 89
#define FIRST_BLACKWELL 100

static const struct {
    int first, last;
} capabilities[] = {
    [PROBE_MMA] = {80, INT_MAX},  [PROBE_WGMMA] = {90, 90},         [PROBE_SCALED_MMA] = {120, 129},
    [PROBE_TCGEN05] = {100, 119}, [PROBE_TCGEN05_K96] = {103, 103},
};

static const struct {
    moebit_function function;
    int first_capability;
} functions[] = {
    {MOEBIT_FUNCTION_RCP_APPROX, 80},
    {MOEBIT_FUNCTION_RSQRT_APPROX, 80},
    {MOEBIT_FUNCTION_EX2_APPROX, 80},
    {MOEBIT_FUNCTION_TANH_APPROX, 80},
    {MOEBIT_FUNCTION_ROUND_BF16, 80},
    {MOEBIT_FUNCTION_ROUND_F16, 80},
    {MOEBIT_FUNCTION_ROUND_E4M3, FIRST_FP8},
    {MOEBIT_FUNCTION_ROUND_E5M2, FIRST_FP8},
    {MOEBIT_FUNCTION_ROUND_E2M1, FIRST_BLACKWELL},
    {MOEBIT_FUNCTION_ROUND_E8M0, FIRST_BLACKWELL},
};

/* cuBLASLt itself says which of these a GPU has. */
static const probe_item matmuls[] = {
    {"cublaslt-e4m3", .format = MOEBIT_FORMAT_E4M3},
    {"cublaslt-fp8_block", .format = MOEBIT_FORMAT_FP8_BLOCK},
    {"cublaslt-fp8_block-rows", .format = MOEBIT_FORMAT_FP8_BLOCK, .row_scales = true},
    {"cublaslt-mxfp8", .format = MOEBIT_FORMAT_MXFP8},
    {"cublaslt-nvfp4", .format = MOEBIT_FORMAT_NVFP4},
};

_Static_assert(2 * COUNT(instructions) + COUNT(functions) + COUNT(matmuls) < PROBE_MAX_ITEMS,
               "there is room for every probe and its twin");

moebit_accumulate probe_expected_model(int capability)
{
    if (capability >= FIRST_BLACKWELL)
        return capability >= 120 ? MOEBIT_ACCUMULATE_SM120 : MOEBIT_ACCUMULATE_SM100;
    if (capability == 90)
        return MOEBIT_ACCUMULATE_SM90;
    return capability == FIRST_FP8 ? MOEBIT_ACCUMULATE_SM89 : MOEBIT_ACCUMULATE_SM80;
}

static probe_item named(probe_item item, const char *name, int capability)
{
    snprintf(item.name, sizeof item.name, "%s%.32s", item.twin ? "twin-" : "", name);
    item.expected = probe_expected_model(capability);
    return item;
}

static bool is_16_bit(moebit_format format)
{
    return format == MOEBIT_FORMAT_BF16 || format == MOEBIT_FORMAT_FP16;
}

static probe_item *add_family(probe_item *next, probe_family family, int capability, bool twin)
{
    if (capability < capabilities[family].first || capability > capabilities[family].last)
        return next;
    for (const probe_instruction *at = instructions; at < instructions + COUNT(instructions); at++)
        if (at->family == family && (is_16_bit(at->a_format) || capability >= FIRST_FP8))
            *next++ =
                named((probe_item){.kind = PROBE_INSTRUCTION, .twin = twin, .instruction = at},
                      at->name, capability);
    return next;
}

static probe_item function_item(moebit_function function, int capability, bool twin)
{
    return named((probe_item){.kind = PROBE_FUNCTION, .twin = twin, .function = function},
                 moebit_choice_name("function", (int)function), capability);
}

int probe_list(int capability, bool twins, probe_item items[PROBE_MAX_ITEMS])
{
    probe_item *next = add_family(items, PROBE_MMA, capability, false);
    next = add_family(next, PROBE_WGMMA, capability, false);
    for (size_t i = 0; i < COUNT(functions); i++)
        if (capability >= functions[i].first_capability)
            *next++ = function_item(functions[i].function, capability, false);
    for (size_t i = 0; i < COUNT(matmuls) && capability >= FIRST_FP8; i++) {
        *next = named(matmuls[i], matmuls[i].name, capability);
        next++->kind = PROBE_MATMUL;
    }
    if (twins)
        *next++ = function_item(MOEBIT_FUNCTION_ROUND_E2M1, FIRST_BLACKWELL, true);
    for (size_t i = 0; twins && i < COUNT(blackwell_families); i++)
        next = add_family(next, blackwell_families[i], capabilities[blackwell_families[i]].first,
                          true);
    for (size_t i = 0; i < COUNT(blackwell_families); i++)
        next = add_family(next, blackwell_families[i], capability, false);
    return (int)(next - items);
}
