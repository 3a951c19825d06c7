"""Prompts and their replies, laid out as arrays for one pass.

A prompt's tokens before the first steered or scored position are its context. The rest, followed
by a reply, are a branch. A reply that only begins a longer one is scored on that one's branch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.rows import FROM_LAST_PROMPT_TOKEN, Span, Tokens

STOP = -1  # as a reply's last token, it stands for any of the model's end tokens


class Reply(NamedTuple):
    """A reply whose score is the log-probability of its tokens after the first `given`."""

    tokens: Tokens
    given: int = 0
    steered: Span = FROM_LAST_PROMPT_TOKEN


class Example(NamedTuple):
    """A prompt, and the replies to it that are scored."""

    prompt: Tokens
    replies: Sequence[Reply]


class Layout(NamedTuple):
    """The branches of a block. Their tokens lie end to end, and only attention pads them."""

    tokens: Tensor  # [token]
    positions: Tensor  # [token]
    steered: Tensor  # [token]
    grid: Tensor  # [context, branch, pos]: the token in each place; padding holds token 0
    places: Tensor  # [token]: its place in the flattened grid
    lengths: Tensor  # [context]
    read: Tensor  # [read]: the tokens whose prediction is scored
    targets: Tensor  # [3, target]: its index in `read`, the token predicted, and its reply


class Size(NamedTuple):
    """What a block's memory depends on."""

    contexts: int
    context_length: int
    branches: int  # for each context
    branch_length: int


@dataclass(frozen=True)
class Block:
    """Some contexts with their branches, which go through the model together."""

    contexts: list[Tokens]
    layout: Layout
    size: Size


class _Branch(NamedTuple):
    tokens: tuple[int, ...]
    start: int  # the position of its first token, counted from the reply
    steered: Span
    replies: dict[int, Reply]  # by their place in the batch


class _Entry(NamedTuple):
    context: Tokens
    branches: list[_Branch]


def lay_out(examples: Sequence[Example], cached: bool, fits: Callable[[Size], bool]) -> list[Block]:
    """Blocks that score all the examples' replies, which are numbered in order.

    Without `cached`, contexts are empty. A block that `fits` refuses is split as far as it can be.
    """
    entries, n_replies = list[_Entry](), 0
    for example in examples:
        context, branches = _branches(example, n_replies, cached)
        n_replies += len(example.replies)
        entries += (_Entry(context, some) for some in _split(context, branches, fits))
    entries.sort(key=lambda entry: _size([entry])[::-1])
    groups: list[list[_Entry]] = []
    for entry in entries:
        if groups and fits(_size([*groups[-1], entry])):
            groups[-1].append(entry)
        else:
            groups.append([entry])
    return [_block(group) for group in groups]


def _branches(example: Example, first: int, cached: bool) -> _Entry:
    prompt, replies = example
    start = min(-1, *(reply.steered.start for reply in replies)) if cached else -len(prompt)
    start = max(start, -len(prompt))
    branches: list[_Branch] = []
    for number, reply in sorted(enumerate(replies, first), key=lambda x: -len(x[1].tokens)):
        tokens = (*prompt[start:], *reply.tokens[:-1])  # the last token is never an input
        alike = (each for each in branches if each.steered == reply.steered)
        branch = next((each for each in alike if each.tokens[: len(tokens)] == tokens), None)
        if branch is None:
            branches.append(branch := _Branch(tokens, start, reply.steered, {}))
        branch.replies[number] = reply
    return _Entry(prompt[:start], branches)


def _split(
    context: Tokens, branches: list[_Branch], fits: Callable[[Size], bool]
) -> Iterator[list[_Branch]]:
    if len(branches) == 1 or fits(_size([_Entry(context, branches)])):
        yield branches
        return
    half = len(branches) // 2
    for some in (branches[:half], branches[half:]):
        yield from _split(context, some, fits)


def _size(entries: Sequence[_Entry]) -> Size:
    longest = max(len(entry.context) for entry in entries)
    return Size(
        len(entries),
        -(-longest // 16) * 16,  # so that products are aligned, and blocks share CUDA graphs
        max(len(entry.branches) for entry in entries),
        max(len(entry.branches[0].tokens) for entry in entries),
    )


def _block(entries: Sequence[_Entry]) -> Block:
    size = _size(entries)
    grid = np.zeros((size.contexts, size.branches, size.branch_length), np.int64)
    columns, targets, n_tokens = [], [], 0
    for row, (context, branches) in enumerate(entries):
        for column, (tokens, start, span, replies) in enumerate(branches):
            steps = np.arange(len(tokens))
            grid[row, column, steps] = n_tokens + steps
            stop = len(tokens) if span.stop is None else span.stop - start
            steered = (steps >= span.start - start) & (steps < stop)
            place = (row * size.branches + column) * size.branch_length
            columns.append(np.stack([tokens, len(context) + steps, steered, place + steps]))
            for number, reply in replies.items():
                scored = range(reply.given, len(reply.tokens))
                targets += [(n_tokens - start - 1 + n, reply.tokens[n], number) for n in scored]
            n_tokens += len(tokens)
    table = np.array(targets).T.copy()
    read, table[0] = np.unique(table[0], return_inverse=True)
    tokens, positions, steered, places = np.concatenate(columns, 1)
    lengths = np.array([len(entry.context) for entry in entries])
    arrays = tokens, positions, steered, grid, places, lengths, read, table
    return Block([entry.context for entry in entries], Layout(*map(torch.from_numpy, arrays)), size)
