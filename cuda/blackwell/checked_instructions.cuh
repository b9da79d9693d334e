/* Comes first in each file whose kernels approximate only in the fused layer. A context does
 * without that layer if state.cu finds that the instructions are not the models. */
#if __CUDA_ARCH__ >= 1000
#define MOEBIT_APPROX_IN_HARDWARE
#endif
