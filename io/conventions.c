#include "io/conventions.h"

moebit_conventions moebit_conventions_enter(void)
{
    moebit_conventions saved = {.plain = newlocale(LC_ALL_MASK, "C", (locale_t)0)};
    saved.locale = uselocale(saved.plain);
    fegetenv(&saved.environment);
    fesetenv(FE_DFL_ENV);
    return saved;
}

void moebit_conventions_leave(const moebit_conventions *saved)
{
    fesetenv(&saved->environment);
    uselocale(saved->locale);
    if (saved->plain)
        freelocale(saved->plain);
}
