/* Each runs a group of tests in the current world, and gives the number that failed. */
#ifndef TESTS_COMM_SUITES_H
#define TESTS_COMM_SUITES_H

int test_all_to_all(void);
int test_fused_forms(void);
int test_schemes(void);
int test_refusals(void);
int test_hybrid(void);
int test_redundant(void);
int test_costs(void);
int test_rounds(void);

#endif
