"""What each rank runs to check docs/distributed.md's table: every rule on every kind of rank."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import layouts_of_ranks as layouts
from language_model import RULES
from optimcore.rules.shipped import SHIPPED
from processes import ROOT
from shards import end_rank, start_rank

DEVICE, FOLDER, RANK, RANKS = sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])
LIMIT = 0.1
CHECKS = {"max_grad_norm": LIMIT, "skip_nonfinite": True}
OPTIONS = {
    "Muon": {"split": 2, "lr": 0.01, "normuon_beta": 0.9},
    "Prodigy": {"d0": 0.01, "d_coef": 9},
}
REDUCING = ["CAME", "StableAdamW", "CautiousAdamW"]
#: The interpreter runs these as it does Adan and CAME, so one kind of rank is enough for them.
ALIKE = SHIPPED.keys() - {"Adan", "CAME"}
#: The rules in each of the table's columns. The first has all others, and the last is for CHECKS.
COLUMNS = [
    ["AdamWScheduleFree"],
    ["Prodigy"],
    ["LAMB", "LARS", "Adafactor", "transformers.Adafactor", "Muon", *REDUCING],
]
COLUMNS.insert(0, sorted(RULES.keys() - {name for names in COLUMNS for name in names}))
ROWS = {
    "FSDP2": [layouts.FSDP2],
    "HSDP": [layouts.HSDP],
    "tensor parallelism": [layouts.TensorParallel, layouts.Strided],
    "pipeline stages": [layouts.Pipeline],
    "FSDP1": [layouts.FSDP1],
    "`ZeroRedundancyOptimizer`": [layouts.ZeRO],
    "DeepSpeed": [partial(layouts.DeepSpeed, stage, LIMIT) for stage in (1, 2, 3)],
}


def cells_of(row):
    """Whether the docs say that each column works."""
    lines = (ROOT / "docs/distributed.md").read_text().splitlines()
    (line,) = (line for line in lines if line.startswith(f"| {row}"))
    return [{"yes": True, "refused": False}[cell.strip()] for cell in line.split("|")[2:-1]]


def maker(rule, **options):
    return partial(RULES[rule][0], **RULES[rule][1] | OPTIONS.get(rule, {}) | options)


def train(run, steps):
    for step in steps:
        layouts.Poison.is_on = step == "poison"
        run.backward(0 if step == "poison" else step)
        run.step()
    return run.weights()


def check_refusal(layout, make):
    run = layout(DEVICE, make)
    before = run.weights()
    with pytest.raises(ValueError, match=r"(FSDP|DeepSpeed).*(FSDP2|gradient_clipping)"):
        train(run, [0])
    assert_close(run.weights(), before, rtol=0, atol=0)


def lack_a_gradient(run):
    next(run.model.parameters()).grad = None
    return lambda: None


def refuse(run):
    group = run.opt.param_groups[0]
    decay, group["weight_decay"] = group["weight_decay"], -1
    return partial(group.update, weight_decay=decay)


def train_with_faults(run, faults):
    """Before each good step, the last rank spoils one. All ranks must skip it, and raise once."""
    errors = []
    for step, fault in enumerate(faults):
        for is_spoilt in (True, False) if fault else (False,):
            run.backward(step)
            undo = fault(run) if is_spoilt and RANK == RANKS - 1 else lambda: None
            try:
                run.step()
            except (RuntimeError, ValueError) as error:
                errors.append(str(error))
            undo()
    assert len(errors) == len(list(filter(None, faults))), errors
    assert all("rank" in error or "weight_decay must be" in error for error in errors), errors


def check_cell(layout, rule, has_checks):
    dtype = torch.float64 if has_checks else torch.float32
    alone = layouts.Run(DEVICE, maker(rule, **CHECKS), dtype)
    expected = train(alone, range(4))
    run = layout(DEVICE, maker(rule, **CHECKS if has_checks else {}))
    if has_checks:
        lacks = lack_a_gradient if run.has_dtensors else None
        # On a GPU the others go on to ZeRO's own broadcast, which a rank that raises has left.
        refuses = None if layout is layouts.ZeRO and DEVICE == "cuda" else refuse
        train_with_faults(run, [refuses, lacks, refuses, None])
    found = train(run, ["poison"] if has_checks else range(4))
    tolerance = 1e-9 if has_checks else 1e-5
    assert_close(
        found, expected, rtol=0, atol=tolerance, msg=lambda text: f"{layout} {rule}: {text}"
    )


def check_rows(rows):
    for row in rows:
        *works, has_checks = cells_of(row)
        for layout in ROWS[row]:
            for rules, is_right in zip(COLUMNS, works, strict=True):
                for rule in (own for own in rules if row == "FSDP2" or own not in ALIKE):
                    if is_right:
                        check_cell(layout, rule, has_checks)
                    else:
                        check_refusal(layout, maker(rule))
            for name in () if has_checks else CHECKS:
                check_refusal(layout, maker("AdamW", **{name: CHECKS[name]}))


def in_torch():
    check_rows([row for row in ROWS if row != "DeepSpeed"])


def on_two_axes():
    torch.distributed.new_group([0, 1])  # Ranks then differ in the groups that they belong to.
    ROWS["tensor parallelism"].remove(layouts.Strided)
    check_rows(["HSDP", "tensor parallelism", "pipeline stages", "FSDP1"])


def in_deepspeed():
    check_rows(["DeepSpeed"])


if __name__ == "__main__":
    start_rank(DEVICE, FOLDER / f"{sys.argv[1]}.store", RANK, RANKS)
    globals()[sys.argv[1]]()
    end_rank()
