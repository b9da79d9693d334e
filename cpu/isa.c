/* The instruction sets of the cpu backend. */
#include "cpu/cpu.h"

#include <stdio.h>

#ifdef MOEBIT_X86_KERNELS
#include <cpuid.h>

#define AVX_STATE 0x06u    /* in XCR0: the system saves the XMM and YMM registers */
#define AVX512_STATE 0xE6u /* and the masks and ZMM registers */

static bool has_all(unsigned bits, unsigned wanted)
{
    return (bits & wanted) == wanted;
}

static bool saves(unsigned state)
{
    unsigned low = 0, high = 0;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, state);
}

static bool has_avx2(void)
{
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA) && saves(AVX_STATE) &&
           __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && has_all(ebx, bit_AVX2);
}

static bool has_avx512(void)
{
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return saves(AVX512_STATE) && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           has_all(ecx, bit_AVX512VNNI) &&
           has_all(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
}

void moebit_cpu_name(char *name, size_t size)
{
    unsigned words[13] = {0};
    for (unsigned part = 0, *word = words; part < 3; part++, word += 4)
        (void)__get_cpuid(0x80000002 + part, word, word + 1, word + 2, word + 3);
    const char *brand = (const char *)words;
    brand += strspn(brand, " ");
    int length = (int)strlen(brand);
    while (length > 0 && brand[length - 1] == ' ')
        length--;
    (void)snprintf(name, size, "%.*s", length > 0 ? length : 6, length > 0 ? brand : "x86-64");
}
#else
void moebit_cpu_name(char *name, size_t size)
{
    (void)snprintf(name, size, "this processor");
}
#endif

moebit_cpu_init moebit_init_c, moebit_init_avx2, moebit_init_avx512;

typedef struct instruction_set {
    moebit_isa isa;
    moebit_isa parent;       /* whose kernels it starts from; auto for none */
    bool (*supported)(void); /* asked only if the parent is; NULL for always */
    moebit_cpu_init *init;
} instruction_set;

/* The best first. */
static const instruction_set sets[] = {
#ifdef MOEBIT_X86_KERNELS
    {MOEBIT_ISA_AVX512, MOEBIT_ISA_AVX2, has_avx512, moebit_init_avx512},
    {MOEBIT_ISA_AVX2, MOEBIT_ISA_C, has_avx2, moebit_init_avx2},
#endif
    {MOEBIT_ISA_C, MOEBIT_ISA_AUTO, NULL, moebit_init_c},
};

#define SET_COUNT (sizeof sets / sizeof *sets)

bool moebit_cpu_load_kernels(moebit_isa isa, moebit_cpu_kernels *kernels)
{
    /* A parent stands after its children. */
    const instruction_set *line[SET_COUNT];
    size_t count = 0;
    for (size_t i = 0; i < SET_COUNT; i++)
        if (sets[i].isa == (count > 0 ? line[count - 1]->parent : isa))
            line[count++] = &sets[i];
    for (size_t i = count; i-- > 0;) {
        if (line[i]->supported && !line[i]->supported())
            return false;
        line[i]->init(kernels);
    }
    return count > 0;
}

moebit_isa moebit_cpu_best_isa(void)
{
    moebit_cpu_kernels unused;
    for (size_t i = 0; i < SET_COUNT; i++)
        if (moebit_cpu_load_kernels(sets[i].isa, &unused))
            return sets[i].isa;
    return MOEBIT_ISA_C;
}
