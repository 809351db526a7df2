"""Asking a llama-server why it sees no GPU."""

from swapper.engines.llama.install import sight

COMPLAINT = "load_backend: failed to load libcuda.so: libcuda.so: cannot open shared object file"


def test_a_complaint_that_is_lost_at_the_programs_exit_is_asked_for_again(monkeypatch, tmp_path):
    answers = iter([sight.Answer(""), sight.Answer(COMPLAINT)])
    monkeypatch.setattr(sight, "ask", lambda *_: next(answers))
    why = sight.why_unseen([str(tmp_path / "llama-server")], {"GGML_BACKEND_PATH": "libcuda.so"})
    assert "libcuda.so is missing" in why
