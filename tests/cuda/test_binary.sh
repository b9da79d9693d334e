#!/bin/sh
# Checks that the library has the native Blackwell instructions for every target, and that the
# kernels with them use no local memory, so spill nothing, and do not call into the driver.
# Usage: test_binary.sh LIBRARY TOOLKIT_BIN_DIR
set -eu

library=$1
# Some toolkits lack the two tools. The wheels nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm have them.
wheels=$(python3 -c 'import nvidia; print(":".join(p + "/cu13/bin" for p in nvidia.__path__))' \
    2>/dev/null) || wheels=$2
PATH=$2:$wheels:$PATH
for tool in cuobjdump nvdisasm; do
    if ! command -v $tool >/dev/null; then
        echo "$tool is missing: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm"
        # In CI a check that cannot run is a failure.
        [ -z "${CI:-}" ] && exit 77 || exit 1
    fi
done

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
failed=0

complain() {
    echo "$target: $1"
    failed=1
}

# expect KERNEL INSTRUCTION...: every kernel with KERNEL in its name has each instruction.
expect() {
    kernel=$1
    shift
    for instruction in "$@"; do
        awk -v kernel="$kernel" -v instruction="$instruction" '
            /Function :/ { wanted = index($0, kernel); kernels += wanted > 0; seen = 0 }
            wanted && !seen && index($0, instruction) { seen = 1; found++ }
            END { exit !(kernels > 0 && found == kernels) }' "$work/code" ||
            complain "$kernel lacks $instruction"
    done
}

for target in sm_100a sm_103a sm_120a sm_121a; do
    cuobjdump --gpu-architecture $target --dump-sass "$library" >"$work/code"
    grep -q "code for $target\$" "$work/code" || complain "no code"
    case $target in
    sm_10*) expect experts_kernel UTCOMMA UTCQMMA UTCCP UTCBAR LDTM.16dp256bit ;;
    *) expect experts_kernel OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X \
        QMMA.SF.16832.F32.E2M1.E4M3.E8 QMMA.SF.16832.F32.E4M3.E4M3.E8 ;;
    esac
    expect experts_kernel UBLKCP F2FP.SATFINITE.E2M1
    expect streaming_kernel F2FP.SATFINITE.E2M1
    if grep -E '[[:space:]](LDL|STL)[.[:space:]]' "$work/code"; then
        complain "a kernel uses local memory"
    fi
    # As ptxas does for a bulk copy to shared::cluster on sm_120.
    if grep 'CALL.ABS' "$work/code"; then
        complain "a kernel calls into the driver"
    fi
    echo "$target: $(grep -c 'Function :' "$work/code") kernels checked"
done
exit $failed
