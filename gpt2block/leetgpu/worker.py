"""The process in which entries run. It takes a hearing from a pipe, reports on it, and exits."""

from gpt2block.job import Refusal
from gpt2block.worker.main import import_libraries, serving
from gpt2block.worker.messages import Crashed, Finished, Refused


def main(descriptor: str) -> None:
    with serving(descriptor) as (hearing, send):
        import_libraries(lambda message: None)
        from gpt2block.leetgpu.court import Court
        from gpt2block.worker.contest import describe

        try:
            Court(hearing, send).sit()
        except Refusal as error:
            send(Refused(str(error)))
        except Exception as error:
            send(Crashed(describe(error)))
        else:
            send(Finished())
