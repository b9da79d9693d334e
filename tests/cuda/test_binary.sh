#!/bin/sh
# Checks that the library has machine code of every kernel for both Blackwell families, and the
# native instructions for every target. The experts kernels, native or portable, must use no local
# memory, so spill nothing, must not call into the driver, and must have no FP64 in their tuned
# epilogue. No kernel of the fused layer may run the models of ex2 and rcp.
# Usage: test_binary.sh LIBRARY TOOLKIT_BIN_DIR
set -eu

library=$(realpath "$1")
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
chained=6family # in a native experts kernel's name; the promoting one has no activation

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

# The kernel's own FP64 instructions. The functions that it calls come after it, and have the exact
# activations and the slow path of division.
fp64_in() {
    awk -v kernel="$1" '
        /Function :/ { inside = index($0, kernel); split("", called) }
        /CALL\.REL/ { match($0, /0x[0-9a-f]+ *;/); called[substr($0, RSTART + 2, RLENGTH - 2)] = 1 }
        match($1, /[1-9a-f][0-9a-f]*/) && (substr($1, RSTART, RLENGTH) " ;") in called { inside = 0 }
        inside && /[[:space:]](DADD|DMUL|DFMA|DSETP)[.[:space:]]|\.F64/' "$work/code"
}

kernels_for() {
    cuobjdump --dump-resource-usage "$library" |
        awk -v target="$1" '
            /^arch = / { arch = $3; sub(/f$/, "", arch) }
            arch == target && $1 == "Function" { print $2 }' | sort
}

kernels_for sm_80 >"$work/portable"
for target in sm_100 sm_120; do
    kernels_for $target | comm -13 - "$work/portable" | grep . && complain "these have only PTX"
    [ -s "$work/portable" ] || complain "no portable kernel was found"
    echo "$target: $(wc -l <"$work/portable") portable kernels have machine code"
done

for target in sm_100a sm_103a sm_120a sm_121a sm_100 sm_120; do
    # By name, since asking for sm_100a gives the code for sm_100 too.
    (cd "$work" && cuobjdump --extract-elf $target.cubin "$library" >/dev/null)
    : >"$work/code"
    for cubin in "$work"/*$target.cubin; do
        if grep -Eq '(experts|prologue|activate)_kernel' "$cubin" &&
            grep -Eq 'moebit_(ex2|rcp|tanh)_approx' "$cubin"; then
            complain "a kernel of the fused layer runs the models of the approximations"
        fi
        if grep -q experts_kernel "$cubin"; then
            cuobjdump --dump-sass "$cubin" >>"$work/code"
        fi
    done
    grep -q "code for $target\$" "$work/code" || complain "no code"
    case $target in
    sm_10?a)
        expect experts_kernel UTCQMMA UTCBAR LDTM.16dp256bit
        expect $chained UTCOMMA UTCHMMA UTCCP UTMALDG.3D
        ;;
    sm_12?a)
        expect experts_kernel QMMA.SF.16832.F32.E4M3.E4M3.E8
        expect $chained OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X QMMA.SF.16832.F32.E2M1.E4M3.E8 \
            HMMA.16816.F32.BF16
        ;;
    esac
    case $target in
    *a)
        expect experts_kernel UBLKCP ACQBULK
        expect $chained F2FP.SATFINITE.E2M1 MUFU.EX2 MUFU.RCP
        expect streaming_kernel F2FP.SATFINITE.E2M1
        ;;
    *) expect experts_kernel HMMA.16816.F32.BF16 ACQBULK MUFU.EX2 MUFU.RCP ;;
    esac
    if fp64_in experts_kernel | head -n 5 | grep .; then
        complain "the tuned epilogue has FP64"
    fi
    if grep -E '[[:space:]](LDL|STL)[.[:space:]]' "$work/code" | head -n 5 | grep .; then
        complain "a kernel uses local memory"
    fi
    # As ptxas does for a bulk copy to shared::cluster on sm_120.
    if grep 'CALL.ABS' "$work/code"; then
        complain "a kernel calls into the driver"
    fi
    echo "$target: $(grep -c 'Function :' "$work/code") kernels checked"
done
exit $failed
