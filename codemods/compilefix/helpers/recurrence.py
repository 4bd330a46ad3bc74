"""Helpers for recurrent layers. A padded batch with a mask replaces each packed sequence."""

from typing import Any

import torch


def tie_to_weight(weight: torch.Tensor, inputs: Any) -> Any:
    """On the CPU, compiling an LSTM's backward pass needs `inputs` to require gradients."""
    if torch.compiler.is_compiling() and isinstance(inputs, torch.Tensor) and inputs.is_cpu:
        return inputs + weight[:0].sum().to(inputs.dtype)
    return inputs


def mask_sequence(
    input: torch.Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Replaces `pack_padded_sequence`. Returns the padded steps and a mask of the valid ones."""
    steps = input.transpose(0, 1) if batch_first else input
    lengths = torch.as_tensor(lengths).to(steps.device, torch.long)
    is_in_range = (lengths > 0) & (lengths <= steps.shape[0])
    torch._assert_async(is_in_range.all(), "lengths are out of range")
    if enforce_sorted:
        torch._assert_async((lengths[1:] <= lengths[:-1]).all(), "lengths are not sorted")
    mask = torch.arange(steps.shape[0], device=steps.device)[:, None] < lengths
    return steps, mask[..., None]


def run_masked_rnn(sequence: Any, hx: Any = None, *, rnn: Any) -> Any:
    """Computes `rnn` of a packed sequence. Each row's state stops at its last valid step."""
    assert not (rnn.proj_size or rnn._forward_hooks or rnn._forward_pre_hooks)
    steps, mask = sequence
    is_lstm, directions = rnn.mode == "LSTM", 1 + rnn.bidirectional
    cell = getattr(torch, f"{rnn.mode.lower()}_cell")
    zeros = steps.new_zeros(rnn.num_layers * directions, steps.shape[1], rnn.hidden_size)
    initial = [zeros] * (1 + is_lstm) if hx is None else hx if is_lstm else [hx]
    final = []
    for layer in range(rnn.num_layers):
        steps = torch.nn.functional.dropout(steps, rnn.dropout, rnn.training and layer > 0)
        steps, outputs = torch.where(mask, steps, 0), []
        for direction, stride in enumerate([1, -1][:directions]):
            index = layer * directions + direction
            state, rows = [part[index] for part in initial], []
            for time in range(steps.shape[0])[::stride]:
                new = cell(steps[time], state if is_lstm else state[0], *rnn.all_weights[index])
                pairs = zip(new if is_lstm else [new], state)  # noqa: B905 (Python 3.9)
                state = [torch.where(mask[time], *pair) for pair in pairs]
                rows.append(state[0])
            outputs.append(torch.stack(rows[::stride]))
            final.append(state)
        steps = torch.cat(outputs, -1)
    hidden = [torch.stack(parts) for parts in zip(*final)]  # noqa: B905 (Python 3.9)
    return (steps, mask), tuple(hidden) if is_lstm else hidden[0]


def pad_masked_sequence(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> Any:
    """Replaces `pad_packed_sequence` for padded steps with a mask."""
    steps, mask = sequence
    lengths = mask.sum((0, 2))
    length = lengths.max().item() if total_length is None else total_length
    torch._assert_async(lengths.max() <= length, "total_length is too short")
    times = torch.arange(length, device=steps.device)
    steps = steps[times.clamp(max=steps.shape[0] - 1)]
    steps = steps.masked_fill((times[:, None] >= lengths)[..., None], padding_value)
    return steps.transpose(0, 1).contiguous() if batch_first else steps, lengths.cpu()
