/* Finalize and the norms, across the backends. */
#include "fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_operation(size && data[0] % 2 ? "norm" : "finalize", data, size, NULL);
    return 0;
}
