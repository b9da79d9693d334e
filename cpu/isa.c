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

moebit_isa moebit_cpu_best_isa(void)
{
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0, saved = 0;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA))
        return MOEBIT_ISA_C;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
    if (!has_all(saved, AVX_STATE) || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ||
        !has_all(ebx, bit_AVX2))
        return MOEBIT_ISA_C;
    const bool avx512 = has_all(saved, AVX512_STATE) && has_all(ecx, bit_AVX512VNNI) &&
                        has_all(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
    return avx512 ? MOEBIT_ISA_AVX512 : MOEBIT_ISA_AVX2;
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
moebit_isa moebit_cpu_best_isa(void)
{
    return MOEBIT_ISA_C;
}

void moebit_cpu_name(char *name, size_t size)
{
    (void)snprintf(name, size, "this processor");
}
#endif
