/* The whole layer: `ref` against `cpu` in every instruction set, fused and by stages. */
#include "fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_operation("moe", data, size, NULL);
    return 0;
}
