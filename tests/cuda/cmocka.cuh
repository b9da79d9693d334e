/* cmocka for C++. Include it last: it has a macro called fail. */
#ifndef TESTS_CUDA_CMOCKA_CUH
#define TESTS_CUDA_CMOCKA_CUH

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

extern "C" {
#include <cmocka.h>
}

#endif
