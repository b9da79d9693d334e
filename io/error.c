#include "io/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void moebit_error_format(moebit_error *error, moebit_status status, const char *format, ...)
{
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
}

void moebit_error_errno(moebit_error *error, const char *what)
{
    moebit_error_format(error, MOEBIT_IO_ERROR, "%s: %s", what, strerror(errno));
}

void moebit_error_prefix(moebit_error *error, const char *prefix)
{
    if (!error)
        return;
    moebit_error cause = *error;
    moebit_error_format(error, cause.status, "%.400s: %s", prefix, cause.message);
}
