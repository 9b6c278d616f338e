import pytest
from running import run


@pytest.mark.parametrize(("flags", "warnings"), [("", 1), ("--batch_size 32 --grad_accumulate 1", 0)])
def test_a_run_of_a_few_steps_on_the_default_batch_says_so_first(clothes, pretrained, tmp_path, flags, warnings):
    shared = f"--root {clothes} --pretrained {pretrained}/encoder --max_epoch 2 --num_workers 0"
    before, _, after = run("finetune", f"{shared} {flags} --output_dir {tmp_path}").partition("epoch 1/2")
    assert before.count("optimiser steps") == warnings and "optimiser steps" not in after
    steps = after.split()[1].split("/")[1]
    assert not warnings or (f"only {steps} optimiser steps" in before and "--config few_labels" in before)
