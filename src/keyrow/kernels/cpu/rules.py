"""What is done with a row's summed gradient: the optimizers' formulas, and two plain uses.

A rule takes `(width, gradient, row, state, settings)`. `state` is three more rows and one scalar
for the same slot, all zero at first, of which a rule uses what it needs. `settings` lists the
rule's numbers in the order in which it unpacks them. A rule may overwrite `gradient`, and what it
returns is added up.
"""

import math
from typing import Any

import numpy as np

from keyrow.kernels.cpu.compiler import inline
from keyrow.kernels.cpu.pointers import Floats, on_stack
from keyrow.kernels.cpu.simd import Span, if_beats, load, multiply_add, sqrt, store, tiled, total

State = tuple[Floats, Floats, Floats, Floats]


@inline
def _decayed(span: Span, gradient: Floats, row: Floats, weight_decay: float) -> Any:
    plain = load(gradient, span)
    return multiply_add(load(row, span), weight_decay, plain) if weight_decay != 0 else plain


@tiled(16, 4, 1)
def _sgd(span: Span, gradient: Floats, row: Floats, state: State, settings: Floats) -> None:
    lr, weight_decay, momentum = settings[0], settings[1], settings[2]
    undampened, nesterov = settings[3], settings[4]
    step = _decayed(span, gradient, row, weight_decay)
    if momentum != 0:
        velocity = step
        if state[3][0] > 0:
            velocity = load(state[0], span) * momentum + step * undampened
        store(state[0], span, velocity)
        step = multiply_add(velocity, momentum, step) if nesterov else velocity
    store(row, span, multiply_add(step, -lr, load(row, span)))


@inline
def sgd(width: int, gradient: Floats, row: Floats, state: State, settings: Floats) -> float:
    """State: the velocity, and the row's steps; both only with momentum."""
    _sgd(width, gradient, row, state, settings)
    if settings[2] != 0:
        state[3][0] += 1
    return 0.0


@tiled(16, 4, 1)
def _adagrad(span: Span, gradient: Floats, row: Floats, sums: Floats, settings: Floats) -> None:
    lr, weight_decay, eps, initial_sum = settings[0], settings[1], settings[2], settings[3]
    step = _decayed(span, gradient, row, weight_decay)
    squares = multiply_add(step, step, load(sums, span))
    store(sums, span, squares)
    store(row, span, multiply_add(step / (sqrt(squares + initial_sum) + eps), -lr, load(row, span)))


@inline
def adagrad(width: int, gradient: Floats, row: Floats, state: State, settings: Floats) -> float:
    """State: the sums of squares, without their initial value."""
    _adagrad(width, gradient, row, state[0], settings)
    return 0.0


@tiled(64, 16, 4, 1)
def _add_squares(span: Span, gradient: Floats, result: Floats) -> None:
    values = load(gradient, span)
    result[0] += total(values * values)


@tiled(16, 4, 1)
def _add_scaled(span: Span, target: Floats, source: Floats, factor: float) -> None:
    store(target, span, multiply_add(load(source, span), factor, load(target, span)))


@inline
def rowwise_adagrad(
    width: int, gradient: Floats, row: Floats, state: State, settings: Floats
) -> float:
    """State: the scalar is the sum of mean squares, without its initial value."""
    lr, weight_decay, eps, initial_sum = settings[0], settings[1], settings[2], settings[3]
    if weight_decay != 0:
        _add_scaled(width, gradient, row, weight_decay)
    squares = on_stack(1, np.float32)
    squares[0] = 0
    _add_squares(width, gradient, squares)
    state[3][0] += squares[0] / np.float32(width)
    _add_scaled(width, row, gradient, -lr / (np.sqrt(state[3][0] + initial_sum) + eps))
    return 0.0


@tiled(16, 4, 1)
def _adam(
    span: Span,
    gradient: Floats,
    row: Floats,
    state: State,
    settings: Floats,
    step_size: float,
    correction: float,
) -> None:
    weight_decay, eps, shrink = settings[1], settings[2], settings[3]
    new_mean, new_square, amsgrad = settings[4], settings[5], settings[8]
    step = _decayed(span, gradient, row, weight_decay)
    mean, square = load(state[0], span), load(state[1], span)
    mean = multiply_add(step, new_mean, mean * (1 - new_mean))
    square = multiply_add(step * step, new_square, square * (1 - new_square))
    store(state[0], span, mean)
    store(state[1], span, square)
    if amsgrad:
        largest = load(state[2], span)
        square = if_beats(square, largest, square, largest)
        store(state[2], span, square)
    direction = mean / multiply_add(sqrt(square), correction, eps)
    store(row, span, multiply_add(direction, -step_size, load(row, span) * shrink))


@inline
def adam(width: int, gradient: Floats, row: Floats, state: State, settings: Floats) -> float:
    """State: the two moments, the largest second moment with amsgrad, and the row's steps."""
    lr, log_beta1, log_beta2 = settings[0], settings[6], settings[7]
    steps = state[3][0] = state[3][0] + np.float32(1)  # stops at 2**24, long after it matters
    step_size = lr / -math.expm1(steps * log_beta1)
    correction = np.float32(1) / np.sqrt(-math.expm1(steps * log_beta2))
    _adam(width, gradient, row, state, settings, step_size, correction)
    return 0.0


@tiled(16, 4, 1)
def _copy(span: Span, source: Floats, target: Floats) -> None:
    store(target, span, load(source, span))


@inline
def keep(width: int, gradient: Floats, row: Floats, state: State, settings: Floats) -> float:
    """The gradient of a dense matrix: `row` is a row of that gradient."""
    _copy(width, gradient, row)
    return 0.0


@inline
def norm(width: int, gradient: Floats, row: Floats, state: State, settings: Floats) -> float:
    """The sum of |g| to the power `settings[0]`. For infinity, the largest |g|."""
    power, result = settings[0], 0.0
    if power == 2:
        squares = on_stack(1, np.float32)
        squares[0] = 0
        _add_squares(width, gradient, squares)
        return float(squares[0])
    for column in range(width):
        size = abs(np.float64(gradient[column]))
        result = np.maximum(result, size) if power == np.inf else result + size**power
    return result


RULES = {rule.__name__: rule for rule in (sgd, adagrad, rowwise_adagrad, adam, keep, norm)}
