"""The differences that `--unsafe-fixes` may make. Validation lets only the stated one pass."""

from enum import Enum


class Allowance(Enum):
    NEW_WEIGHTS = "the layer's weights are made once, are trained and join the state_dict"
    NEW_STATE_KEYS = "the state_dict gets new keys, which old checkpoints lack"
    RANDOM_STREAM = "other random numbers are drawn from the same seed"
    GLOBAL_SETTING = "it changes a Dynamo setting for the whole process"
    ASSUMED_SIZES = (
        "under it, Inductor does not squeeze a size that the data makes 1, may take the `max` of"
        " no rows without an error, and may round floats from the data in another way"
    )
    ZERO_GRADIENTS = (
        "tensors that a call does not use get gradients of zero instead of None, through its result"
    )
    COPIED_RESULT = "in captured runs, a tensor that was passed on unchanged is a copy"
    ALL_ROWS = "captured runs send every row through the layer and its hooks, which may be slower"
    DROPPED_LAYERS_RUN = (
        "a dropped layer still runs when captured, and updates its cache or statistics"
    )
    FIXED_BUFFER = "captured runs stop if a checkpoint gives the buffer other values"
    CHECKED_ASSUMPTION = "captured runs stop on inputs that break an assumption"
    REBUILT_TABLE = "captured runs do not keep a table that is built on first use"
    LOST_MESSAGES = "compiled and exported runs no longer write the message"
    LOST_TIMINGS = "compiled and exported runs no longer record the time"
    LOST_LEAF = "in compiled and exported runs, the new tensor does not require gradients"
    SKIPPED_CODE = (
        "captured runs also run code that the original skips, which may be slower, call hooks or"
        " fail on other inputs"
    )
    DEVICE_ASSERTION = (
        "captured runs check values with torch._assert_async, which raises RuntimeError or, under"
        " Inductor, may abort the process"
    )
