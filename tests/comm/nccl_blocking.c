/* NCCL's own variable can make its calls block, and then no wait of the transport ends in time. */
#include "comm/transports/transports.h"
#include "tests/support/harness.h"

#include <stdlib.h>
#include <string.h>

/* A rank loads the transport before it touches a GPU, so a comm on the CPU can stand in. */
static bool is_refused(const char *blocking, double timeout_seconds)
{
    assert_int_equal(setenv("NCCL_COMM_BLOCKING", blocking, 1), 0);
    moebit_comm comm = {.context = context, .config.timeout_seconds = timeout_seconds};
    assert_true(moebit_begin(context, "comm"));
    moebit_nccl_link.load(&comm);
    moebit_nccl_link.close(&comm);
    return moebit_end(context) == MOEBIT_INVALID &&
           strstr(moebit_last_error(context), "NCCL_COMM_BLOCKING=1 would defeat timeout_seconds");
}

TEST(blocking_is_refused_unless_the_timeout_is_infinite)
{
    assert_true(is_refused("1", 60));
    assert_true(is_refused("0x1", 60)); /* as NCCL reads it */
    assert_false(is_refused("1", INFINITY));
    assert_false(is_refused("0", 60));
    assert_false(is_refused("", 60));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blocking_is_refused_unless_the_timeout_is_infinite),
    };
    return RUN_ON_CPU(tests);
}
