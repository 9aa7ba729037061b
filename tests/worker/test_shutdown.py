"""A worker that is told to stop."""

from tests.support.calls import first_token, greedy, model_status, refused, reply
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until


def test_a_signal_does_not_wait_for_a_model_that_is_loading(tmp_path):
    models = {"quick": scripted("quick"), "endless": scripted("endless", load_seconds=3600)}
    worker = Process(tmp_path, "worker", models=models, drain_timeout=0.2).start()
    try:
        reply(worker.stub, model="quick")
        waiting = worker.stub.Generate(greedy(model="endless"))
        wait_until(lambda: model_status(worker.stub, "endless").loading)
        worker.popen.terminate()
        assert worker.popen.wait(20) == 0
        assert waiting.code().name in ("UNAVAILABLE", "CANCELLED")
    finally:
        worker.popen.kill()
    assert list(tmp_path.rglob("*.state"))


def test_a_reply_that_outlasts_the_draining_is_sent_to_resume_elsewhere(tmp_path):
    models = {"m": scripted(step_seconds=0.02)}
    with Process(tmp_path, "worker", models=models, drain_timeout=2) as worker:
        stream = worker.stub.Generate(greedy(max_tokens=-1, speculation=False))
        first_token(stream)
        worker.popen.terminate()
        with refused("UNAVAILABLE", "shutting down"):
            list(stream)
        assert worker.popen.wait(60) == 0
