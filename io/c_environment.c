#include "io/c_environment.h"

moebit_c_environment moebit_c_environment_enter(void)
{
    moebit_c_environment saved = {.plain = newlocale(LC_ALL_MASK, "C", (locale_t)0)};
    saved.locale = uselocale(saved.plain);
    fegetenv(&saved.environment);
    fesetenv(FE_DFL_ENV);
    return saved;
}

void moebit_c_environment_leave(const moebit_c_environment *saved)
{
    fesetenv(&saved->environment);
    uselocale(saved->locale);
    if (saved->plain)
        freelocale(saved->plain);
}
