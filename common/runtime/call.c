/* One public call: its first error, and the floating-point state it runs in. */
#include "common/runtime/context.h"

#include <stdarg.h>
#include <stdio.h>

bool moebit_begin(moebit_context *context, const char *operation)
{
    if (!context)
        return false;
    context->operation = operation;
    context->status = MOEBIT_OK;
    context->message[0] = '\0';
    moebit_fp_enter(&context->caller_fp_state);
    if (context->backend.enter)
        context->backend.enter(context);
    return moebit_ok(context);
}

moebit_status moebit_end(moebit_context *context)
{
    if (!context)
        return MOEBIT_INVALID;
    if (context->backend.leave)
        context->backend.leave(context);
    moebit_fp_leave(&context->caller_fp_state);
    return context->status;
}

bool moebit_fail(moebit_context *context, moebit_status status, const char *format, ...)
{
    if (!moebit_ok(context))
        return false;
    context->status = status;
    const int used =
        snprintf(context->message, sizeof context->message, "%s: ", context->operation);
    va_list values;
    va_start(values, format);
    (void)vsnprintf(context->message + used, sizeof context->message - (size_t)used, format,
                    values);
    va_end(values);
    return false;
}

const char *moebit_last_error(const moebit_context *context)
{
    return context ? context->message : "the context is NULL";
}
