/* Arithmetic and the C library's conversions follow the calling thread's locale, rounding mode and
 * flush mode. Whatever computes, reads or prints a number runs between these two calls, which nest.
 */
#ifndef MOEBIT_IO_C_ENVIRONMENT_H
#define MOEBIT_IO_C_ENVIRONMENT_H

#include <fenv.h>
#include <locale.h>

typedef struct moebit_c_environment {
    locale_t plain;
    locale_t locale;
    fenv_t environment;
} moebit_c_environment;

/* Switches this thread to the defaults, and gives what it had. */
moebit_c_environment moebit_c_environment_enter(void);
void moebit_c_environment_leave(const moebit_c_environment *saved);

#endif
