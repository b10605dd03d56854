"""Update rules, loss scales, averaging and schedules, as pure functions."""
