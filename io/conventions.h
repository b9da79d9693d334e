/* Arithmetic and the C library's conversions follow the calling thread's locale, rounding mode and
 * flush mode. Whatever computes, reads or prints a number runs between these two calls, which nest.
 */
#ifndef MOEBIT_IO_CONVENTIONS_H
#define MOEBIT_IO_CONVENTIONS_H

#include <fenv.h>
#include <locale.h>

typedef struct moebit_conventions {
    locale_t plain;
    locale_t locale;
    fenv_t environment;
} moebit_conventions;

/* Switches this thread to the defaults, and gives what it had. */
moebit_conventions moebit_conventions_enter(void);
void moebit_conventions_leave(const moebit_conventions *saved);

#endif
