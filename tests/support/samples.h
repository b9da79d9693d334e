/* Inputs. Gaussian data hides most differences between correct kernels, so there are others. */
#ifndef TESTS_SUPPORT_SAMPLES_H
#define TESTS_SUPPORT_SAMPLES_H

#include "tests/support/tensors.h"

typedef enum sample_kind {
    SAMPLE_NORMAL,
    SAMPLE_TIES,      /* few significant bits, so that quotients land on rounding ties */
    SAMPLE_SPREAD,    /* runs of 16 many binades apart, with zeros of both signs */
    SAMPLE_EXTREME,   /* the same over the type's whole range; the first row is zero */
    SAMPLE_NONFINITE, /* spread, with some Inf and NaN, and a last row of NaN */
    SAMPLE_KINDS,
} sample_kind;

/* These fill the tensor and return it. */
moebit_tensor sample(moebit_tensor tensor, sample_kind kind);
moebit_tensor normal(moebit_tensor tensor, float deviation);
moebit_tensor uniform(moebit_tensor tensor, float least, float most);
moebit_tensor random_codes(moebit_tensor tensor);

#endif
