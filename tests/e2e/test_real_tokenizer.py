"""The bare flag with SmolLM2's tokenizer and real text trains, saves and resumes from the wheel."""

import sys
from pathlib import Path

from tests.support.launches import build_argv
from tests.support.real_text import DOCUMENTS, assert_resume_matches_training, run_command


def test_bare_flag_trains_and_resumes_on_text_file(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(DOCUMENTS), encoding="utf-8")
    (tmp_path / "job.yaml").write_text("data_path: text.txt\n")

    def run_training(*flags):
        command = build_argv(Path(sys.executable).with_name("kvpipe"), "train job.yaml", *flags)
        return run_command(command, cwd=tmp_path)

    assert_resume_matches_training(run_training, tmp_path / "checkpoint")
