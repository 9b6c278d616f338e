"""--eval of a distillation checkpoint."""

import shutil

from running import NANO, TEACHER, metrics, run


def test_a_student_is_evaluated_without_its_teacher(tiny, tmp_path):
    teacher = shutil.copytree(TEACHER, tmp_path / "teacher")
    run("pretrain", f"{tiny} {NANO} --teacher {teacher} --max_epoch 1 --output_dir {tmp_path}/run")
    shutil.rmtree(teacher)
    for flag in ("resume", "pretrained"):
        run("pretrain", f"{tiny} --eval --{flag} {tmp_path}/run/checkpoint_last.pth --output_dir {tmp_path}/{flag}")
        assert metrics(tmp_path / flag)[-1]["knn_acc1"] == metrics(tmp_path / "run")[-1]["knn_acc1"]
