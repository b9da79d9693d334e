/* Kernels that place rows with atomic counters give any order within an expert. */
#include "validate/judge/dumps.h"

#include "validate/compare.h"

#include <stdlib.h>

bool moebit_is_valid_permutation(moebit_inquiry *inquiry, const moebit_dumps *dumps)
{
    static const char *const names[] = {"out.expanded_idx_to_permuted_idx", "out.expert_offsets",
                                        "out.permuted_idx_to_token_idx"};
    moebit_tensor ours[3], theirs[3];
    for (int i = 0; i < 3; i++) {
        ours[i] = moebit_tensor_named(inquiry, dumps->computed, names[i]);
        theirs[i] = moebit_tensor_named(inquiry, dumps->stored, names[i]);
    }
    if (!theirs[0].data || !ours[1].data || !ours[2].data ||
        (theirs[1].data && moebit_compare(&ours[1], &theirs[1]).count))
        return false;
    /* Their rows must be ours, dealt among the routes of the same expert. */
    moebit_tensor ids = moebit_tensor_named(inquiry, dumps->inputs, "topk_ids");
    int64_t rows = moebit_count_elements(&ours[2]), routes = moebit_count_elements(&ours[0]);
    int64_t *owners = moebit_pool_take(inquiry, &inquiry->pool, rows, sizeof *owners);
    for (int64_t route = 0; owners && route < routes; route++)
        if (moebit_element_value(&ours[0], route) >= 0)
            owners[(int64_t)moebit_element_value(&ours[0], route)] = route + 1;
    for (int64_t route = 0; owners && route < routes; route++) {
        double row = moebit_element_value(&theirs[0], route);
        if ((row < 0) != (moebit_element_value(&ours[0], route) < 0) || row >= (double)rows)
            return false;
        if (row < 0)
            continue;
        int64_t owner = owners[(int64_t)row] - 1, token = route / moebit_tensor_cols(&ids);
        if (owner < 0 || moebit_element_value(&ids, owner) != moebit_element_value(&ids, route) ||
            (theirs[2].data && moebit_element_value(&theirs[2], (int64_t)row) != (double)token))
            return false;
        owners[(int64_t)row] = 0;
    }
    return owners != NULL;
}
