#include "tests/cpu/variants.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_OUTPUTS 8
#define UNWRITTEN 0xA5

moebit_context *variants[6];
int variant_count;

int open_variants(void **state)
{
    open_cpu(state);
    const moebit_isa best = moebit_context_settings(context)->isa;
    close_backend(state);
    for (int isa = MOEBIT_ISA_C; isa <= (int)best; isa++)
        for (int threads = 1; threads <= 3; threads += 2)
            variants[variant_count++] = new_context(MOEBIT_BACKEND_CPU, (moebit_isa)isa, threads);
    return open_ref(state);
}

int close_variants(void **state)
{
    while (variant_count > 0)
        moebit_context_destroy(variants[--variant_count]);
    return close_backend(state);
}

static size_t bytes_of(moebit_tensor tensor)
{
    const int64_t stride = tensor.row_stride ? tensor.row_stride : cols_of(tensor);
    const int64_t elements = rows_of(tensor) ? (rows_of(tensor) - 1) * stride + cols_of(tensor) : 0;
    return (size_t)elements * moebit_dtype_size(tensor.dtype);
}

moebit_tensor fenced(moebit_tensor tensor)
{
    const size_t bytes = bytes_of(tensor), page = (size_t)sysconf(_SC_PAGESIZE);
    if (bytes == 0)
        return tensor;
    const size_t usable = (bytes + page - 1) / page * page;
    uint8_t *start =
        mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + usable, page, PROT_NONE) != 0)
        fail_case("cannot map %zu bytes", usable);
    tensor.data = memcpy(start + usable - bytes, tensor.data, bytes);
    return tensor;
}

static void run_on(moebit_context *backend, operation *call, const void *arguments,
                   moebit_tensor *const *outputs)
{
    for (; *outputs; outputs++)
        if (bytes_of(**outputs) > 0)
            memset((*outputs)->data, UNWRITTEN, bytes_of(**outputs));
    if (call(backend, arguments) != MOEBIT_OK)
        fail_case("%s: %s", moebit_context_describe(backend), moebit_last_error(backend));
}

void assert_all_agree(operation *call, const void *arguments, moebit_tensor *const *outputs)
{
    moebit_tensor wanted[MAX_OUTPUTS];
    run_on(context, call, arguments, outputs);
    int count = 0;
    for (; outputs[count]; count++) {
        wanted[count] = *outputs[count];
        *outputs[count] = fenced(wanted[count]);
    }
    for (int variant = 0; variant < variant_count; variant++) {
        run_on(variants[variant], call, arguments, outputs);
        for (int i = 0; i < count; i++)
            if (bytes_of(wanted[i]) > 0 &&
                memcmp(outputs[i]->data, wanted[i].data, bytes_of(wanted[i])) != 0) {
                assert_same(moebit_context_describe(variants[variant]), *outputs[i], wanted[i]);
                fail_case("%s wrote between rows", moebit_context_describe(variants[variant]));
            }
    }
    for (int i = 0; i < count; i++)
        *outputs[i] = wanted[i];
}
