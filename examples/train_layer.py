"""A tiny NVFP4 layer learns to imitate another, with a serving kernel's bits going forward."""

import torch

import moebit.nn

EXPERTS, HIDDEN, WIDTH, STEPS = 4, 128, 64, 150


def random_layer() -> moebit.nn.TrainableMoE:
    return moebit.nn.TrainableMoE(
        torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / HIDDEN**0.5,
        torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5,
        gate_weight=torch.randn(EXPERTS, HIDDEN) / HIDDEN**0.5,
        top_k=2,
        format="nvfp4",
        w13_input_scale=6 / 2688,
        w2_input_scale=24 / 2688,
        numerics="trtllm",
    )


def main() -> None:
    torch.manual_seed(0)
    teacher, student = random_layer().quantized(), random_layer()
    x = torch.randn(256, HIDDEN).bfloat16()
    target, optimizer, losses = teacher(x).float(), torch.optim.Adam(student.parameters(), 5e-3), []
    for step in range(STEPS + 1):
        loss = (student(x).float() - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 30 == 0:
            print(f"step {step:3}: loss {losses[-1]:.4f}")
    served = torch.equal(student(x), student.quantized()(x))
    print(f"the served layer has the trainer's bits: {served}")
    if not served or losses[-1] > losses[0] / 10:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
