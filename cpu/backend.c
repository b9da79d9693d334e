#include "common/backend.h"

void moebit_cpu_backend(moebit_backend_table *table)
{
    moebit_ref_backend(table);
}
