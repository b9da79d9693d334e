/* Kernels that place rows with atomic counters give any order within an expert. */
#include "validate/judge/stored_results.h"

#include "validate/judge/compare.h"

#include <stdlib.h>

bool moebit_is_valid_permutation(moebit_judge_state *judge, const moebit_stored_results *loaded)
{
    static const char *const names[] = {"out.expanded_idx_to_permuted_idx", "out.expert_offsets",
                                        "out.permuted_idx_to_token_idx"};
    moebit_tensor expected[3], actual[3];
    for (int i = 0; i < 3; i++) {
        expected[i] = moebit_tensor_named(judge, loaded->computed, names[i]);
        actual[i] = moebit_tensor_named(judge, loaded->stored, names[i]);
    }
    if (!actual[0].data || !expected[1].data || !expected[2].data ||
        (actual[1].data && moebit_compare(&expected[1], &actual[1]).count))
        return false;
    /* The stored rows must be the computed ones, dealt among the routes of the same expert. */
    moebit_tensor ids = moebit_tensor_named(judge, loaded->inputs, "topk_ids");
    int64_t rows = moebit_count_elements(&expected[2]),
            routes = moebit_count_elements(&expected[0]);
    int64_t *owners = moebit_pool_take(judge, &judge->pool, rows, sizeof *owners);
    for (int64_t route = 0; owners && route < routes; route++)
        if (moebit_element_value(&expected[0], route) >= 0)
            owners[(int64_t)moebit_element_value(&expected[0], route)] = route + 1;
    for (int64_t route = 0; owners && route < routes; route++) {
        double row = moebit_element_value(&actual[0], route);
        if ((row < 0) != (moebit_element_value(&expected[0], route) < 0) || row >= (double)rows)
            return false;
        if (row < 0)
            continue;
        int64_t owner = owners[(int64_t)row] - 1, token = route / moebit_tensor_cols(&ids);
        if (owner < 0 || moebit_element_value(&ids, owner) != moebit_element_value(&ids, route) ||
            (actual[2].data && moebit_element_value(&actual[2], (int64_t)row) != (double)token))
            return false;
        owners[(int64_t)row] = 0;
    }
    return owners != NULL;
}
